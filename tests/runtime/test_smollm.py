"""A real model against transformers."""

import numpy as np
import pytest

import tritwise as tw
from tests.runtime.published import smollm_folder
from tritwise.cli.model_check import TEXT

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture(scope="module")
def theirs():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(smollm_folder(), dtype=torch.float32)
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(smollm_folder())


@pytest.fixture(scope="module")
def model():
    return tw.load(smollm_folder())


def test_the_same_greedy_reply(model, theirs):
    oracle, tokenizer = theirs
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    expected = oracle.generate(**inputs, max_new_tokens=40, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    reply = model.chat(QUESTION, max_tokens=40, temperature=0)
    assert reply.prompt_tokens == inputs["input_ids"].shape[1]
    assert (reply, reply.tokens) == (tokenizer.decode(expected), expected.tolist())


def test_the_same_perplexity(model, theirs):
    oracle, tokenizer = theirs
    text = (
        TEXT
        + "\n\ndef gcd(a, b):\n    return gcd(b, a % b) if b else a\n\nÇa coûte 12,50 € à Zürich. "
        + TEXT
    )
    tokens = tokenizer(text, return_tensors="pt")["input_ids"]
    assert model.perplexity(text) == pytest.approx(
        np.exp(oracle(tokens, labels=tokens).loss.item()), rel=1e-3
    )


def test_a_conversation_ends_its_turns_and_reuses_its_cache(model):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    first = model.chat(messages, max_tokens=60, temperature=0)
    assert "Paris" in first and first.finish_reason == "stop"
    messages += [first.message, {"role": "user", "content": "And of Italy?"}]
    second = model.chat(messages, max_tokens=60, temperature=0)
    assert second.cached_tokens >= first.prompt_tokens + len(first.tokens)
    model.engine.forget()
    assert model.chat(messages, max_tokens=60, temperature=0) == second
