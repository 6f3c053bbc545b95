"""From the body of a request to what the engine is to do. All that can be refused is refused here."""

from dataclasses import dataclass, fields, replace
from typing import Any

from tritwise.runtime import Model
from tritwise.runtime.model import ContextError
from tritwise.runtime.options import Options
from tritwise.server.errors import ApiError
from tritwise.server.grammar import Grammars, Matcher, json_rule, reply_grammar
from tritwise.server.protocol import Body, ChatBody, ChosenTool, CompletionBody, Function
from tritwise.server.tool_prompt import with_tools_as_text
from tritwise.text.reader import ReplyForm

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Task:
    """One choice of a reply."""

    prompt: list[int]
    max_tokens: int | None
    options: Options
    form: ReplyForm | None = None
    alternatives: int | None = None  # how many go with each log probability; None for no log probabilities
    constraint: Matcher | None = None


class Planner:
    def __init__(self, model: Model) -> None:
        self.model, self.grammars = model, Grammars(model)

    def completion(self, body: CompletionBody) -> list[Task]:
        if body.echo and body.logprobs is not None:
            raise ApiError(400, "The log probabilities of a prompt are not supported.", param="echo")
        options, schema = self._options(body), body.response_format.wanted
        tasks = [
            Task(self.model.prompt_ids(prompt), body.max_tokens, options, None, body.logprobs)
            for prompt in body.prompts
        ]
        return self._choices(tasks, body, None if schema is None else reply_grammar(json_rule(schema), {}))

    def chat(self, body: ChatBody) -> list[Task]:
        options = self._options(body)
        prompt, form = self._chat_prompt(body)
        if body.thinking and not form.may_reason:
            raise ApiError(400, "This model's chat template has no reasoning to turn on.")
        limit = body.max_completion_tokens or body.max_tokens
        task = Task(prompt, limit, options, form, body.top_logprobs if body.logprobs else None)
        return self._choices([task], body, self._chat_grammar(body, prompt, form))

    def _options(self, body: Body) -> Options:
        options = {field.name: getattr(body, field.name) for field in fields(Options)}
        if options["top_k"] == -1:  # vLLM's way to say "all"
            options["top_k"] = 0
        return self.model.defaults.updated(options)

    def _chat_prompt(self, body: ChatBody) -> tuple[list[int], ReplyForm]:
        model = self.model
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools if body.tool_choice != "none"]
        if any("tools" in source for source in model.tokenizer.templates.values()):
            return model.chat_prompt(messages, tools, body.thinking)
        prompt, form = model.chat_prompt(
            with_tools_as_text(messages, tools, model.tokenizer), None, body.thinking
        )
        return prompt, replace(form, tools={tool["function"]["name"]: tool["function"] for tool in tools})

    def _chat_grammar(self, body: ChatBody, prompt: list[int], form: ReplyForm) -> str | None:
        """None where the model may write as it likes."""
        functions = [tool.function for tool in body.tools if tool.function.name in form.tools]
        must_call, parallel = body.tool_choice == "required", body.parallel_tool_calls
        if isinstance(body.tool_choice, ChosenTool):
            functions = [each for each in functions if each.name == body.tool_choice.function.name]
            must_call, parallel = True, False
        schema = body.response_format.wanted
        if schema is None and not must_call and all(parallel and not each.strict for each in functions):
            return None
        if schema is not None and must_call:  # this turn has no answer, but a wrong schema is still an error
            self.grammars.compile(reply_grammar(json_rule(schema), {}))
        has_reasoned = self.model.tokenizer.decode(prompt[-16:]).rstrip().endswith("</think>")
        return reply_grammar(
            None if schema is None else json_rule(schema),
            {function.name: _arguments_rule(function) for function in functions},
            must_call=must_call,
            parallel=parallel,
            may_reason=form.may_reason and not has_reasoned,
            in_reasoning=form.in_reasoning,
        )

    def _choices(self, tasks: list[Task], body: Body, grammar: str | None) -> list[Task]:
        """`n` of each task. Choice i has the seed plus i, so the first is what n = 1 gives."""
        context = self.model.config.context
        for task in tasks:
            if len(task.prompt) + (task.max_tokens or 0) > context:
                raise ContextError(
                    f"The prompt has {len(task.prompt)} tokens and the reply may have {task.max_tokens}, but "
                    f"the context holds {context}. Shorten the prompt, or lower max_tokens."
                )
        if grammar and body.ignore_eos:
            raise ApiError(
                400, "ignore_eos cannot go with a schema, which ends the reply.", param="ignore_eos"
            )
        matcher = self.grammars.compile(grammar) if grammar else None
        return [
            replace(
                task,
                options=replace(task.options, seed=None if body.seed is None else body.seed + choice),
                constraint=matcher.copy() if matcher else None,
            )
            for task in tasks
            for choice in range(body.n)
        ]


def _arguments_rule(function: Function) -> str:
    schema: dict[str, Any] = {"type": "object", **(function.parameters or _NO_ARGUMENTS)}
    return json_rule(schema, exact=function.strict)
