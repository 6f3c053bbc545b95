"""llama.cpp as an oracle."""

import ctypes
import os

import numpy as np
import pytest

import tritwise as tw
from tests.support.containers import write_gguf
from tests.support.llama_cpp import IDS, ROUNDED_ERROR, bindings, their_logits, their_tokens
from tests.support.models import random_model, worst_error
from tests.support.smollm import smollm_q8_0
from tests.text.vocabularies import real_metadata
from tritwise.export.writer import write_gguf as write_keys
from tritwise.runtime.scoring import divergence
from tritwise.text.gguf import SPLITTINGS, tokenizer_from_gguf

llama = bindings()


def their_quantisation(source, kind):
    settings, target = llama.llama_model_quantize_default_params(), source.with_name(f"{kind}.gguf")
    settings.ftype, settings.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    assert llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings)) == 0
    return target


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0", "TQ1_0", "TQ2_0"])
def test_files_from_its_quantiser(tmp_path, device, family, kind):
    """Their embeddings and heads come out as Q4_K and Q6_K."""
    model = random_model(family, "binary" if kind == "Q1_0" else "ternary")
    path = their_quantisation(write_gguf(model, tmp_path / "F32.gguf"), kind)
    ours = tw.load(path, device)
    stored = {tensor.format for tensor in ours.checkpoint.tensors.values()}
    error = worst_error(ours.logits(IDS), their_logits(path, IDS, len(IDS)))
    assert kind.lower() in stored and error < ROUNDED_ERROR


@pytest.mark.parametrize("pre", sorted(SPLITTINGS.keys() - {"falcon_e"}))
def test_splits_text_alike(tmp_path, pre):
    metadata = real_metadata("falcon") | {"tokenizer.ggml.pre": pre}
    write_keys(tmp_path / "vocabulary.gguf", metadata, [], False)
    parts = [*"ab AS 1234567\n\t\r.,!$+<=>^~|`_'\"é\u0301中٣½😀\u00a0«", "'ll", "'RE", "  ", "the"]
    texts = ["".join(row) for row in np.random.default_rng(0).choice(parts, (500, 12))]
    ours = tokenizer_from_gguf(metadata)
    assert [ours.encode(text) for text in texts] == their_tokens(tmp_path / "vocabulary.gguf", texts)


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    return smollm_q8_0(tmp_path_factory.mktemp("smollm"))


@pytest.mark.parametrize("rows", [512, 1], ids=["prompt", "decode"])
def test_rounding_loses_no_more_than_llama_cpp(smollm, device, rows):
    path, ids, expected = smollm
    steps = []
    options = {"rows": 1} if rows == 1 else {}
    tw.load(path, device).engine.score(ids, 0, lambda _, step: steps.append(step.copy()), **options)
    ours, theirs = (
        divergence(expected, np.concatenate(steps)),
        divergence(expected, their_logits(path, ids, rows)),
    )
    print(f"KL divergence: ours {ours:.3e}, llama.cpp's {theirs:.3e}, over {len(ids)} tokens")
    assert ours <= 1.1 * theirs
