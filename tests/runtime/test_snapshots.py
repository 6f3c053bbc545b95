"""Resuming a model whose state cannot be cut back."""

from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.published import llama_cpp_file
from tests.runtime.test_engine import continuation, make_engine, run, start, text
from tests.text.vocabularies import byte_metadata
from tritwise import backends
from tritwise.backends import get_backend
from tritwise.errors import DeviceError
from tritwise.models.synthetic import SHAPES
from tritwise.runtime import Model
from tritwise.runtime.snapshots import MIN_SNAPSHOTS
from tritwise.runtime.stream import read_all
from tritwise.step import PAGE_TOKENS

END = 1000  # ends a turn, and is never drawn
# Like Qwen3.5's, it opens the reasoning of the new turn and leaves that of earlier ones out.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>{{ '\\n\\n</think>\\n\\n' if enable_thinking is false else '\\n' }}"
)


@pytest.fixture(params=[False, True], ids=["blocking", "queueing"])
def engine(request):
    return make_engine(request.param, recurrent=True)


def resumed_at(engine, prompt, count=100):
    reply = run(engine, prompt, count, stops={END})
    assert reply.tokens == continuation(prompt, count)
    return reply.cached_tokens


def turns(*lengths):
    return [token for length in lengths for token in [*text(length - 1, seed=length), END]] + [1, 2, 3]


def test_a_new_turn_and_an_edit_resume_within_a_page_of_the_change(engine):
    assert resumed_at(engine, turns(300, 200, 410)) == 0
    assert resumed_at(engine, turns(300, 200, 150)) == 448
    assert resumed_at(engine, turns(300, 200, 150)) == 640
    assert resumed_at(engine, turns(300, 200, 150, 90, 70)) == 640
    assert resumed_at(engine, turns(300, 200, 150, 90, 71)) == 704


@pytest.mark.parametrize("length", [10, 44, 45, 46, 300])
def test_a_continuation_computes_only_what_is_new(engine, length):
    history = text(length) + run(engine, text(length), 20).tokens
    assert resumed_at(engine, history + text(7, seed=1)) == len(history) - 1


def test_a_shared_prefix_gets_a_snapshot_and_costs_no_conversation_its_own(engine):
    first, second, third = (text(200) + text(150, seed) for seed in (1, 2, 3))
    reply = run(engine, first, 5)
    assert [resumed_at(engine, prompt, 1) for prompt in (second, third)] == [0, 192]
    assert resumed_at(engine, first + reply.tokens) == len(first) + 4


def test_plain_text_is_not_cut_into_more_steps(engine):
    run(engine, text(1100), 1)
    assert [len(step.tokens) for step in engine.program.steps] == [512, 512, 76]
    assert resumed_at(engine, text(1090)) == 1024


def test_states_do_not_grow_with_time(engine):
    for length in range(100, 140):
        resumed_at(engine, turns(length, 2 * length), 2 * PAGE_TOKENS)
    assert len(engine.program.states) <= engine.cache.max_snapshots + 2


@pytest.mark.parametrize("queues", [False, True])
def test_one_state_is_enough_and_none_is_an_error(queues):
    engine = make_engine(queues, recurrent=True, most_states=1)
    prompts = [text(64), text(64) + continuation(text(64), 1), text(100, 1)]
    assert run(engine, prompts[0], 1).tokens == continuation(prompts[0], 1)
    replies = read_all(engine, [start(engine, prompt, 70) for prompt in prompts[1:]])
    assert [reply.tokens for reply in replies] == [continuation(prompt, 70) for prompt in prompts[1:]]
    assert replies[0].cached_tokens == 64
    with pytest.raises(DeviceError, match="out of memory"):
        run(make_engine(queues, recurrent=True, most_states=0), text(5), 1)


def test_a_chat_on_each_device(device):
    if "Gated DeltaNet" not in get_backend(device).extensions:
        pytest.skip(f"{device} does not implement Gated DeltaNet")
    checkpoint = replace(SHAPES["tiny-hybrid"](), metadata=byte_metadata(TEMPLATE))
    model = Model(checkpoint, device, activations="float")
    settings = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    messages = [{"role": "user", "content": "Tell me about the tides. " * 6}]
    thought = model.chat(messages, **settings)
    answer = model.chat(messages, thinking=False, **settings)
    assert thought == "" != thought.reasoning and answer.reasoning == "" != answer

    messages += [{"role": "assistant", "content": "They follow the Moon. " * 4}]
    chats = [[*messages, {"role": "user", "content": question * 20}] for question in ("Why? ", "How? ")]
    resumed = [model.chat(chat, **settings) for chat in chats]
    assert [reply.cached_tokens for reply in (answer, *resumed)] == [128, 128, 256]
    for chat, reply in zip(chats, resumed, strict=True):
        logits = model.logits(model.tokenize(model.template.render(chat)) + reply.tokens[:-1])
        assert np.argmax(logits[-6:], axis=1).tolist() == reply.tokens


def test_the_turn_after_many_calls_of_tools_resumes_before_them():
    template = llama_cpp_file("templates/Qwen3.5-4B.jinja").read_text("utf-8")
    model = Model(replace(SHAPES["tiny-hybrid"](), metadata=byte_metadata(template)), "cpu")
    model.engine.cache.max_snapshots = MIN_SNAPSHOTS
    messages = [{"role": "user", "content": "Tell me about the tides. " * 12}]
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    for _ in range(5):
        model.chat(messages, 70, ignore_eos=True)
        messages += [{"role": "assistant", "reasoning_content": "Hm. " * 20, "tool_calls": [call]}]
        messages += [{"role": "tool", "content": "High at noon. " * 6}]
    assert model.chat([*messages, {"role": "user", "content": "Why?"}], 1).cached_tokens == 256


def test_a_device_that_lacks_an_op_is_refused_by_name_and_passed_over(monkeypatch):
    monkeypatch.setattr(get_backend("cpu"), "extensions", frozenset({"gated attention", "Hadamard rotation"}))
    monkeypatch.setattr(backends, "_hardware", lambda: iter(["cpu", "reference"]))
    monkeypatch.setattr(backends, "_backends", {"cpu": get_backend("cpu")})
    with pytest.raises(DeviceError, match="needs Gated DeltaNet, which"):
        Model(SHAPES["tiny-hybrid"](), "cpu")
    assert Model(SHAPES["tiny-hybrid"](), "auto").device == "reference"
    assert Model(SHAPES["tiny"](), "auto").device == "cpu"
