"""The ways in which the engine cuts work into steps give the same answers, on every device."""

from dataclasses import replace

import numpy as np
import pytest

from tritwise.models.synthetic import BONSAI_1_7B, TINY, random_checkpoint
from tritwise.runtime import Model
from tritwise.runtime.options import Options
from tritwise.runtime.request import Request

QWEN = replace(TINY, family="qwen3", rope_scaling=BONSAI_1_7B.rope_scaling)
BITNET = replace(TINY, family="bitnet", gate="relu2", rule="int8_per_token")
MODELS = {
    "1-bit": lambda: random_checkpoint(QWEN, "binary"),
    "ternary": lambda: random_checkpoint(QWEN, "ternary", tied=False),
    "bitnet": lambda: random_checkpoint(BITNET, "ternary_tensor", head="f16"),
}
TOKENS = np.random.default_rng(0).integers(TINY.vocabulary, size=513).tolist()
# Each path may round activations to int8 in its own way, which costs about 1% a projection.
# A wrong position or page moves these logits by 20% or more.
TOLERANCE = 0.05


@pytest.fixture(scope="module", params=MODELS)
def model(request, device):
    return Model(MODELS[request.param](), device)


def one_by_one(model, tokens):
    rows = []
    model.engine.score(tokens, 0, lambda position, logits: rows.append(logits[0]), rows=1)
    return np.stack(rows)


def assert_close(actual, expected):
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < TOLERANCE


def request(prompt, count):
    return Request(prompt, count, Options(temperature=1.0, seed=len(prompt)), TINY.vocabulary, logits=True)


def test_prompts_agree_with_token_by_token_decoding(model):
    expected = one_by_one(model, TOKENS)
    for length in (*range(1, 10), 31, 32, 33, 513):
        model.engine.forget()
        (token,) = model.engine.tokens(request(TOKENS[:length], 1))
        assert_close(token.logits, expected[length - 1])
    assert_close(model.logits(TOKENS[:70]), expected[:70])
    assert_close(Model(model.checkpoint, "reference").logits(TOKENS[:70]), expected[:70])


def test_a_batch_that_shares_pages_agrees_with_each_sequence_alone(model):
    model.engine.forget()
    prompts = [TOKENS[:130], [*TOKENS[:128], 5], TOKENS[200:261], [9], TOKENS[:64] + TOKENS[300:310]]
    requests = [model.engine.add(request(prompt, 4 + index)) for index, prompt in enumerate(prompts)]
    model.engine.wait(lambda: all(each.finish for each in requests))
    assert [each.cached_tokens for each in requests] == [0, 128, 0, 0, 64]
    requests.append(turn := model.engine.add(request([*requests[2].tokens, 1, 2], 3)))
    model.engine.wait(lambda: bool(turn.finish))
    assert turn.cached_tokens == 66
    for each in requests:
        alone = model.logits(each.tokens[:-1])[each.prompt_tokens - 1 :]
        assert_close(np.stack([token.logits for token in each.output]), alone)
