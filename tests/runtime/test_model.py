"""The public `Model`, on small random weights."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

import tritwise as tw
from tests.text.vocabularies import CHATML, byte_metadata
from tritwise.backends import get_backend
from tritwise.models.synthetic import BONSAI_1_7B, SHAPES, TINY, random_checkpoint
from tritwise.runtime.options import Options, recommended_options
from tritwise.runtime.scoring import log_softmax
from tritwise.step import Result
from tritwise.text.reply import ToolCall

SMALL = replace(
    TINY, layers=1, width=64, ffn_width=64, head_dim=16, rope_dims=16, vocabulary=264, context=200
)
HI = [{"role": "user", "content": "Hi"}]


def small_model(template=CHATML, config=SMALL):
    return tw.Model(replace(random_checkpoint(config, "f32"), metadata=byte_metadata(template)), "reference")


@pytest.fixture(scope="module")
def model():
    return small_model()


def test_greedy_tokens_are_the_top_logits(model):
    reply = model.generate("Hello", max_tokens=8, temperature=0, ignore_eos=True)
    logits = model.logits(model.tokenize("Hello") + reply.tokens)
    assert logits.dtype == np.float32 and logits.shape == (13, 264)
    assert reply.tokens == logits[4:-1].argmax(1).tolist()
    assert (reply.finish_reason, reply.prompt_tokens) == ("length", 5)


def test_a_seed_gives_one_reply_alone_streamed_and_in_a_batch(model):
    options = {"max_tokens": 12, "seed": 1, "temperature": 1.0}
    alone = model.generate("a", **options)
    assert "".join(model.stream("a", **options)) == alone
    assert model.generate(["other text", "a", model.tokenize("a")], **options)[1:] == [alone, alone]
    assert model.generate("a", **options | {"seed": 2}).tokens != alone.tokens
    assert len({tuple(reply.tokens) for reply in model.generate(["a"] * 3, 12, temperature=5, top_k=0)}) == 3
    assert pickle.loads(pickle.dumps(alone)).tokens == alone.tokens
    assert model.generate([]) == [] and model.generate("a", max_tokens=0) == ""


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-60}])
def test_each_filter_can_narrow_the_draw_to_the_top_token(model, narrow):
    wide = {"temperature": 3, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}
    greedy = model.generate("a", 6, temperature=0).tokens
    assert model.generate("a", 6, **wide | narrow).tokens == greedy != model.generate("a", 6, **wide).tokens


def test_draws_follow_the_softmax(model):
    chances = np.exp(log_softmax(model.logits([7])[0]))
    options = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True}
    draws = [model.generate([7], 1, seed=seed, **options).tokens[0] for seed in range(400)]
    expected = 400 * chances.max()
    assert abs(draws.count(chances.argmax()) - expected) < 4 * expected**0.5


@pytest.mark.parametrize("queues", [False, True])
def test_the_penalty_covers_the_prompt_and_the_reply(queues):
    model = small_model()
    model.engine.program.queues = queues
    prompt = model.generate([1], 5, temperature=0, ignore_eos=True).tokens
    tokens = model.generate(prompt, 30, temperature=0, repetition_penalty=100, ignore_eos=True).tokens
    assert len(set(tokens) - set(prompt)) == 30


def test_a_stop_string_ends_the_reply_before_it(model):
    whole = model.generate("a", 40, seed=3, temperature=2, ignore_eos=True)
    stop = whole[10:13]
    reply = model.generate("a", 40, seed=3, temperature=2, ignore_eos=True, stop=["never", stop])
    assert (reply, reply.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_a_reply_ends_with_the_context(model):
    reply = model.generate([1] * 197, max_tokens=None, ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")


def test_a_closed_stream_keeps_what_was_read(model):
    with model.stream("a", seed=0, ignore_eos=True) as stream:
        first = next(stream)
    assert (stream.reply, stream.reply.finish_reason, list(stream)) == (first, "cancelled", [])


def test_a_chat_reply_carries_its_reasoning_and_its_calls():
    model = small_model(
        "{{ tools | length }}{{ messages | tojson }}{% if enable_thinking %}<think>\n{% endif %}"
    )
    script = (
        'Hm.\n</think>\n\nOne moment.\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|im_end|>'
    )
    tokens = iter(model.tokenize(script))
    model.engine.program.submit = lambda step: lambda: Result([next(tokens)])
    reply = model.chat(HI, tools=[{"name": "f"}], thinking=True)
    assert (reply, reply.reasoning, reply.tool_calls) == ("One moment.", "Hm.", [ToolCall("f", {})])
    assert reply.finish_reason == "tool_calls"
    assert json.dumps(reply.message) in model.template.render([*HI, reply.message], [{"name": "f"}])


def test_bonsai_does_not_think_unless_asked():
    model = small_model(
        "{{ enable_thinking }}", replace(SMALL, family="qwen3", vocabulary=BONSAI_1_7B.vocabulary)
    )
    assert model.detokenize(model.stream_chat(HI).request.tokens) == "False"
    assert model.detokenize(model.stream_chat(HI, thinking=True).request.tokens) == "True"


def test_perplexity_predicts_every_token_once(model):
    tokens = list(range(100, 180))
    scores = [log_softmax(model.logits(tokens[:-1][at : at + 70])) for at in (0, 70)]
    expected = np.exp(-np.concatenate(scores)[np.arange(79), tokens[1:]].mean())
    assert model.perplexity(tokens, window=70) == pytest.approx(expected, rel=1e-5)


def test_a_model_without_a_tokenizer_runs_on_ids():
    model = tw.Model(random_checkpoint(SMALL), "reference")
    assert len(model.generate(np.array([1, 2]), 3).tokens) == 3
    with pytest.raises(tw.ModelError, match="no tokenizer"):
        model.generate("text")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate("a" * 250), "250 tokens.*200"),
        (lambda m: m.chat([{"role": "user", "content": "a" * 231}]), "250 tokens.*200"),
        (lambda m: m.logits([1] * 201), "201 tokens.*200"),
        (lambda m: m.chat([{"role": "user", "content": "a"}], thinking="no"), "thinking is 'no'"),
        (lambda m: m.stream("a" * 1_000_000), "over 400 tokens.*200"),
        (lambda m: m.stream("a" * 2_000_000), "over 1048576 characters.*200"),
        (lambda m: m.generate(""), "empty"),
        (lambda m: m.logits([1, 264]), "264.*0 to 263"),
        (lambda m: m.logits([-1]), "-1"),
        (lambda m: m.logits([1.5]), "token ids"),
        (lambda m: m.generate(b"ab"), "token ids"),
        (lambda m: m.generate(None), "token ids"),
        (lambda m: m.generate("a", max_tokens=-1), "max_tokens"),
        (lambda m: m.generate("a", temperature=float("nan")), "temperature"),
        (lambda m: m.generate("a", top_p=0), "top_p"),
        (lambda m: m.generate("a", top_k=1.5), "top_k"),
        (lambda m: m.generate("a", stop=""), "stop"),
        (lambda m: m.chat(HI, temp=1), "Unknown option 'temp'"),
        (lambda m: m.perplexity("a"), "at least 2"),
        (lambda m: small_model(template=None).chat(HI), "no chat template"),
        (lambda m: tw.Model(m.checkpoint, "reference", context=201), "context"),
        (lambda m: tw.Model(m.checkpoint, "reference", activations="int4"), "int4"),
    ],
)
def test_bad_input_is_refused(model, call, message):
    with pytest.raises(tw.TritwiseError, match=message):
        call(model)


def test_a_model_too_large_for_the_device_is_refused_unread(monkeypatch):
    monkeypatch.setattr(get_backend("reference"), "free_memory", lambda: 10**9)
    with pytest.raises(tw.DeviceError, match=r"needs 2\.\d+ GB, but reference has 1\.00 GB free"):
        tw.Model(SHAPES["bonsai-8b"](), "reference")


def test_recommended_sampling(tmp_path):
    def from_folder(**settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return recommended_options(replace(SHAPES["tiny"](), folder=tmp_path))

    bonsai = SHAPES["bonsai-1.7b"]()
    assert recommended_options(bonsai) == Options(0.5, 20, 0.85)
    assert recommended_options(replace(bonsai, metadata={"general.sampling.temp": 0.25})) == Options(
        0.25, 20, 0.85
    )
    assert from_folder(do_sample=True, temperature=0.6, top_p=0.9) == recommended_options(
        SHAPES["bitnet-2b4t"]()
    )
    assert from_folder(do_sample=False, temperature=0.6).temperature == 0
    with pytest.raises(tw.ModelError, match="top_p"):
        from_folder(top_p=7)


def test_a_perplexity_that_is_not_finite_is_an_error():
    checkpoint = random_checkpoint(TINY, "f32")
    gain = checkpoint.tensors["output_norm.weight"]
    huge = {"output_norm.weight": replace(gain, read=lambda: gain.read() * 1e6)}
    with pytest.raises(tw.ModelError, match="not finite"):
        tw.Model(replace(checkpoint, tensors=checkpoint.tensors | huge), "reference").perplexity([1, 2, 3])
