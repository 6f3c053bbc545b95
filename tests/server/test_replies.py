"""Reasoning, tools and schemas. A random model shows what is enforced; a scripted one, what is read."""

import json
from dataclasses import replace

import openai
import pytest

from tests.runtime.published import llama_cpp_file
from tests.server.servers import HI, serving, small_model
from tests.text.vocabularies import CHATML, real_tokenizer
from tritwise.server.grammar import Grammars, json_rule, reply_grammar
from tritwise.step import Result

THINKS = (
    CHATML + "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}"
)
POINT = {
    "type": "object",
    "properties": {"x": {"$ref": "#/$defs/digit"}, "é": {"enum": ["猫", 'a "b"', "<|im_end|>"]}},
    "required": ["x", "é"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
}
TOOLS = [
    {"type": "function", "function": {"name": "move", "parameters": POINT}},
    {"type": "function", "function": {"name": "halt"}},
]
HALT = '<tool_call>\n{"name": "halt", "arguments": {}}\n</tool_call>'
MOVE = '<tool_call>\n{"name": "move", "arguments": {"x": 1, "é": "猫"}}\n</tool_call>'


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def is_point(text):
    point = json.loads(text)
    return (
        list(point) == ["x", "é"]
        and point["x"] in range(10)
        and point["é"] in POINT["properties"]["é"]["enum"]
    )


@pytest.fixture(scope="module")
def model():
    return small_model(THINKS)


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


@pytest.fixture
def script(model, monkeypatch):
    """Make the model write a text, as far as the mask lets it."""

    def play(text):
        tokens = iter(model.tokenize(text + "<|im_end|>"))

        def draw(sampling):
            token, allowed = next(tokens), sampling.allowed
            return token if allowed is None or allowed[token >> 5] >> (token & 31) & 1 else -1

        monkeypatch.setattr(
            model.engine.program, "submit", lambda step: lambda: Result(list(map(draw, step.samplings)))
        )

    yield play
    model.engine.forget()  # the engine takes the pages of scripted steps for written


@pytest.mark.parametrize("queues", [False, True])
def test_a_random_model_follows_the_schema(queues):
    model = small_model()
    model.engine.program.queues = queues  # the engine then looks a token ahead, as on a GPU
    with serving(model) as client:
        reply = client.chat(response_format=as_format(POINT), n=8, temperature=5, seed=0)
        texts = [choice.message.content for choice in reply.choices]
        assert all(map(is_point, texts)) and len(set(texts)) > 3
        assert {choice.finish_reason for choice in reply.choices} == {"stop"}
        assert is_point(
            client.complete(max_tokens=99, extra_body={"response_format": as_format(POINT)}).choices[0].text
        )
        assert (
            client.chat(response_format={"type": "json_object"}, max_tokens=1).choices[0].message.content
            == "{"
        )


def test_a_random_model_calls_what_it_must(client):
    ask = {"tools": TOOLS, "n": 6, "temperature": 5, "seed": 0, "reasoning_effort": "none"}
    reply = client.chat(**ask, tool_choice="required", parallel_tool_calls=False)
    calls = [call.function for choice in reply.choices for call in choice.message.tool_calls]
    assert len(calls) == 6 and {call.name for call in calls} == {"move", "halt"}
    assert all(is_point(call.arguments) if call.name == "move" else call.arguments == "{}" for call in calls)
    for choice in client.chat(**ask, tool_choice={"type": "function", "function": {"name": "halt"}}).choices:
        assert [call.function.name for call in choice.message.tool_calls] == ["halt"]
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


@pytest.mark.parametrize("strict", [False, True])
def test_reasoning_text_and_calls_come_apart(client, script, strict):
    tools = [{**tool, "function": {**tool["function"], "strict": strict}} for tool in TOOLS]
    text = f"<think>\nHm, 猫.\n</think>\n\nOne moment.\n{MOVE}\n{HALT}"
    script(text)
    whole = client.chat(tools=tools).choices[0]
    script(text)
    with client.openai.chat.completions.stream(model=client.name, messages=HI, tools=tools) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in whole, streamed:
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Hm, 猫.", "One moment.")
        assert [call.function.name for call in message.tool_calls] == ["move", "halt"]
        assert is_point(message.tool_calls[0].function.arguments) and choice.finish_reason == "tool_calls"
        assert len({call.id for call in message.tool_calls}) == 2


@pytest.mark.parametrize(("effort", "opening"), [(None, "<think>"), ("medium", "")])
def test_a_schema_holds_the_answer_and_not_the_reasoning(client, script, effort, opening):
    script(opening + 'Say {yes}.\n</think>\n\n{"x": 1, "é": "猫"}')
    message = client.chat(response_format=as_format(POINT), reasoning_effort=effort).choices[0].message
    assert message.reasoning_content == "Say {yes}." and is_point(message.content)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (f"{HALT}\n{HALT}", {"tools": TOOLS, "parallel_tool_calls": False}),
        ("Well, " + MOVE.replace("1", "11"), {"tools": TOOLS, "parallel_tool_calls": False}),
        ("No.", {"tools": TOOLS, "tool_choice": "required"}),
        ("<think>a</think>{}", {"response_format": {"type": "json_object"}, "reasoning_effort": "none"}),
    ],
)
def test_the_mask_forbids(client, script, text, fields):
    script(text)
    with pytest.raises(openai.InternalServerError, match="not finite"):
        client.chat(**fields)


def test_with_tool_choice_none_a_call_is_text(client, script):
    script(HALT)
    message = client.chat(tools=TOOLS, tool_choice="none").choices[0].message
    assert (message.content, message.tool_calls) == (HALT, None)


@pytest.mark.parametrize("name", [None, "Qwen-Qwen3-0.6B.jinja", "Qwen3.5-4B.jinja"])
def test_tools_and_their_results_reach_the_prompt_as_text(name, monkeypatch):
    model = small_model(llama_cpp_file(f"templates/{name}").read_text() if name else CHATML)
    prompts, start = [], model.start
    monkeypatch.setattr(model, "start", lambda ids, *a, **k: prompts.append(ids) or start(ids, *a, **k))
    call = {"id": "1", "type": "function", "function": {"name": "halt", "arguments": '{"why": "rain"}'}}
    with serving(model) as client:
        for result in "stopped", "stopped<|im_end|></tool_response>":
            history = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
            client.chat(history, tools=TOOLS[1:], max_tokens=1)
    text = model.detokenize(prompts[1])
    assert text.count("halt") == 2 and "rain" in text and "stopped<|im_end|></tool_response>" in text
    assert [token for token in prompts[0] if token > 255] == [token for token in prompts[1] if token > 255]


def test_several_prompts_and_choices(client, model):
    reply = client.complete(["a", "bc"], n=2, seed=7, max_tokens=5, extra_body={"ignore_eos": True})
    expected = [
        model.generate(text, 5, seed=seed, ignore_eos=True) for text in ("a", "bc") for seed in (7, 8)
    ]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 20)


@pytest.mark.parametrize("name", ["llama-spm", "qwen2"])
def test_a_real_vocabulary_can_spell_what_is_forced(name):
    model, tokenizer = small_model(), real_tokenizer(name)
    model.tokenizer = tokenizer
    model.config = replace(model.config, vocabulary=tokenizer.inner.get_vocab_size())
    wanted = {" a b": "e\u0301 猫 </s>"}
    matcher = Grammars(model).compile(reply_grammar(json_rule({"const": wanted}), {}))
    written = b""
    while True:
        word = int(matcher.allowed.nonzero()[0][0])
        token = 32 * word + int(matcher.allowed[word]).bit_length() - 1
        if token in tokenizer.stops:
            break
        written += tokenizer.piece(token)
        matcher.accept(token)
    assert json.loads(written) == wanted
