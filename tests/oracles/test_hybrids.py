"""Logits of small random Qwen3.5 models against transformers, llama.cpp and mlx-lm.

transformers cannot rotate, so it runs the plain model that the rotated weights stand for. llama.cpp needs
llama-cpp-python, and its converter needs TRITWISE_TEST_LLAMA_MODELS to lie in a copy of its source.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tritwise as tw
from tests.support.containers import write_safetensors
from tests.support.hybrids import random_hybrid, unrotated, write_hybrid_gguf, write_hybrid_mlx
from tests.support.llama_cpp import bindings, their_logits
from tests.support.models import logits, worst_error
from tritwise.backends import get_backend

IDS = np.random.default_rng(0).integers(0, 301, 150).tolist()  # over two of everybody's chunks of 64
FLOAT_ERROR = 2e-3  # the cache is float16
ROUNDED_ERROR = 5e-2


def error(path, expected, device="reference", activations="float"):
    measured = worst_error(tw.load(path, device, activations=activations).logits(IDS), expected)
    print(f"worst relative error of a row: {measured:.2e}")
    return measured


@pytest.fixture(scope="module")
def model():
    return random_hybrid()


@pytest.fixture
def hybrid_device(device):
    if "Gated DeltaNet" not in get_backend(device).extensions:
        pytest.skip(f"{device} does not implement Gated DeltaNet")
    return device


def test_float_safetensors(tmp_path):
    model = random_hybrid("float", linear_num_value_heads=2, tie_word_embeddings=True)
    assert error(write_safetensors(model, tmp_path), logits(model, IDS)) < FLOAT_ERROR


def test_the_text_of_a_model_that_also_sees(tmp_path, model):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.Qwen3_5Config(text_config=model.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = model.model, model.lm_head
    assert error(write_safetensors(whole, tmp_path, torch.bfloat16), logits(model, IDS)) < FLOAT_ERROR


def test_without_a_rotation(tmp_path, model):
    assert error(write_hybrid_mlx(model, tmp_path), logits(model, IDS)) < FLOAT_ERROR
    model = random_hybrid("binary", linear_key_head_dim=128, linear_value_head_dim=128)
    assert error(write_hybrid_gguf(model, tmp_path / "m.gguf", "Q1_0"), logits(model, IDS)) < FLOAT_ERROR


@pytest.mark.parametrize(("kind", "tied"), [("Q2_0", True), ("PQ2_0", False), ("PTQ1_0", True)])
def test_rotated_ggufs_of_both_versions(tmp_path, kind, tied):
    model = random_hybrid(tie_word_embeddings=tied)
    path = write_hybrid_gguf(model, tmp_path / "m.gguf", kind, block=128)
    assert error(path, logits(unrotated(model, 128), IDS)) < FLOAT_ERROR


def test_a_rotation_without_signs_or_grouped_heads(tmp_path, model):
    """Its blocks lie within heads, so it does not matter to the plain model in which order those come."""
    keys = {f"prism.hadamard.sign_{key}": None for key in ("widths", "values")}
    keys["prism.hadamard.sign_mode"] = "identity"
    path = write_hybrid_gguf(model, tmp_path / "m.gguf", "F16", block=64, grouped=False, keys=keys)
    assert error(path, logits(unrotated(model, 64, np.ones), IDS)) < FLOAT_ERROR


def test_a_rotated_mlx_pack(tmp_path, model):
    assert error(write_hybrid_mlx(model, tmp_path, 128), logits(unrotated(model, 128), IDS)) < FLOAT_ERROR


def test_default_settings_on_each_device(tmp_path, model, hybrid_device):
    path = write_hybrid_gguf(model, tmp_path / "m.gguf", block=128)
    assert error(path, logits(unrotated(model, 128), IDS), hybrid_device, None) < ROUNDED_ERROR


# The converter knows tokenizers by a hash of their output, and a random model has none.
CONVERT = """
from conversion.qwen import Qwen3_5TextModel
import convert_hf_to_gguf
Qwen3_5TextModel.set_vocab = lambda self: (
    self.gguf_writer.add_tokenizer_model("none"), self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
)
convert_hf_to_gguf.main()
"""


def test_llama_cpp_on_a_file_from_its_converter(tmp_path, model):
    bindings()
    source = Path(os.environ.get("TRITWISE_TEST_LLAMA_MODELS", tmp_path)).parent
    if not (source / "convert_hf_to_gguf.py").exists():
        pytest.skip("TRITWISE_TEST_LLAMA_MODELS does not lie in llama.cpp's source")
    folder, path = write_safetensors(model, tmp_path), tmp_path / "m.gguf"
    options = ["--outtype", "f32", "--no-mtp", "--outfile", path]
    environment = os.environ | {"PYTHONPATH": str(source / "gguf-py")}
    subprocess.run(
        [sys.executable, "-B", "-c", CONVERT, folder, *options], cwd=source, env=environment, check=True
    )
    for rows in len(IDS), 1:
        assert error(path, their_logits(path, IDS, rows)) < 3 * FLOAT_ERROR  # their queries are float16 too


@pytest.mark.parametrize("tied", [True, False])
def test_mlx_lm_with_a_rotation(tmp_path, tied):
    utils = pytest.importorskip("mlx_lm.utils", reason="mlx-lm is not installed")
    import mlx.core as mx

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "linear_num_value_heads": 8}
    folder = write_hybrid_mlx(random_hybrid(tie_word_embeddings=tied, **sizes), tmp_path, 512)
    theirs, _ = utils.load_model(folder)
    expected = np.array(theirs(mx.array([IDS]))[0].astype(mx.float32))
    assert error(folder, expected) < 3 * FLOAT_ERROR  # their embeddings are float16 too
