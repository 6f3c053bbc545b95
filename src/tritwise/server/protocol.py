"""The bodies of requests. A field that is not here, or a value that would not be honoured, is an error."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from tritwise.server.errors import ApiError

MAX_CHOICES = 64  # prompts times n
MAX_ALTERNATIVES = 20
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_FIELDS = 64  # of one object, so that a body full of unknown ones is refused quickly

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]


def _only(*neutral: Any, instead: str = "Leave it out") -> Any:
    """The type of a parameter that is not implemented, but that clients send with a value of no effect."""

    def check(value: Any) -> Any:
        if value not in neutral:
            raise ValueError(f"{value!r:.60} is not supported. {instead}")
        return value

    return Annotated[Any, AfterValidator(check)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """As at OpenAI, null asks for the default."""
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_FIELDS:
            raise ValueError(f"it has {len(given)} fields, but the limit is {MAX_FIELDS}")
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # the schema is enforced either way


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema must be given with the type "json_schema", and with no other')
        return self

    @property
    def wanted(self) -> dict[str, Any] | None:
        """The schema that the answer must follow."""
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


Penalty: Any = _only(0, instead="Use repetition_penalty")
Empty: Any = _only({}, [], "")


class Body(Strict):
    """What both routes take. `Options` checks the ranges of its own fields."""

    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Items[str] | None = None
    ignore_eos: bool = False

    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: Empty = None
    user: str = ""  # this and `safety_identifier` only label a request
    safety_identifier: str = ""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise _refusal(error) from None


class CompletionBody(Body):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Count = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Empty = None

    @property
    def prompts(self) -> list[Any]:
        one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if one else list(self.prompt)


class Echoed(Strict):
    """Clients send replies back with fields of their own, such as `parsed`, which say nothing new."""

    model_config = ConfigDict(extra="ignore")


class Arguments(Echoed):
    name: str
    arguments: str | dict[str, Any]


class PastCall(Echoed):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Arguments


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[TextPart] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] | None = None
    tool_call_id: str | None = None
    annotations: Empty = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)  # the official client's copy of `content`


class Function(Strict):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Named(Strict):
    name: str


class ChosenTool(Strict):
    type: Literal["function"]
    function: Named


class TemplateOptions(Strict):
    enable_thinking: bool | None = None


class ChatBody(Body):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "medium"] | None = None  # these models reason or do not
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    store: Literal[False] = False
    modalities: Items[Literal["text"]] = ["text"]
    service_tier: Literal["auto", "default"] = "auto"

    @model_validator(mode="after")
    def _agree(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        if isinstance(choice := self.tool_choice, ChosenTool) and choice.function.name not in names:
            raise ValueError(f"tool_choice names {choice.function.name!r:.60}, which is not among the tools")
        if choice == "required" and not names:
            raise ValueError('tool_choice is "required", but there are no tools')
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ. Give one")
        if self.reasoning_effort and self.chat_template_kwargs.enable_thinking not in (None, self.thinking):
            raise ValueError("reasoning_effort and enable_thinking disagree. Give one")
        return self

    @property
    def thinking(self) -> bool | None:
        if self.reasoning_effort:
            return self.reasoning_effort != "none"
        return self.chat_template_kwargs.enable_thinking


def _refusal(error: ValidationError) -> ApiError:
    """Of the ways in which a field fails the members of a union, the deepest says most."""
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    field = problems[0]["loc"][:1]
    problem = max((each for each in problems if each["loc"][:1] == field), key=lambda each: len(each["loc"]))
    steps = [str(step)[:60] for step in problem["loc"]]
    param = ".".join(steps[:1] + [step for step in steps[1:] if "[" not in step and step != "str"]) or None
    if problem["type"] == "extra_forbidden":
        return ApiError(
            400, f"{param} is not supported. Leave it out.", param=param, code="unsupported_parameter"
        )
    reason = problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param or 'The request'} is not valid: {reason}.", param=param)
