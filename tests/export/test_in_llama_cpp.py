"""Converted files in llama.cpp, through llama-cpp-python, which must be installed by hand."""

import pytest

import tritwise as tw
from tests.export.test_convert import LLAMA3, with_float32_scales
from tests.export.test_vocabulary import BYTES, TEXT, trained
from tests.support.containers import write_gguf
from tests.support.hybrids import random_hybrid
from tests.support.llama_cpp import IDS, ROUNDED_ERROR, bindings, their_logits
from tests.support.models import YARN, logits, random_model, worst_error

CASES = {
    "legacy Q2_0": (lambda: random_model("qwen3", "ternary_128"), "Q2_0_g128", "q2_0"),
    "PQ2_0": (lambda: random_model("qwen3", "ternary"), "PQ2_0", "tq2_0"),
    "I2_S with float32 scales": (lambda: with_float32_scales("llama"), "I2_S", "q2_0"),
    "float32 scales in Qwen3": (lambda: with_float32_scales("qwen3"), None, "tq1_0"),
    "1-bit": (lambda: random_model("llama", "binary"), None, "q1_0"),
    "BitNet with SiLU": (lambda: random_model("bitnet", "bitnet", hidden_act="silu"), None, "tq2_0"),
    "Llama 3's RoPE": (lambda: random_model("llama", rope_parameters=LLAMA3), None, "bf16"),
    "YaRN's factor": (
        lambda: random_model("qwen3", rope_parameters=YARN | {"attention_factor": 1.5}),
        None,
        None,
    ),
    "hybrid": (random_hybrid, None, "q2_0"),
}

llama = bindings()


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_logits_of_transformers(tmp_path, name):
    make, stored, kind = CASES[name]
    source = model = make()
    if stored:
        source = write_gguf(model, tmp_path / "in.gguf", stored, "F16" if stored == "I2_S" else None)
    path = tw.convert(source, tmp_path / "out.gguf", kind).path
    assert worst_error(their_logits(path, IDS, len(IDS)), logits(model, IDS)) < ROUNDED_ERROR


def test_it_gives_the_tokens_of_transformers(tmp_path):
    tokenizer = trained(BYTES)
    path = tw.convert(random_model("llama", "ternary"), tmp_path / "out.gguf", tokenizer=tokenizer).path
    theirs = llama.Llama(str(path), vocab_only=True, verbose=False)
    assert theirs.tokenize(TEXT.encode()) == tokenizer.encode(TEXT)
