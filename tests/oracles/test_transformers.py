"""Logits of small random models, from each container, against transformers.

Containers are tried on the reference back end, and each family on every device.
"""

from functools import partial

import numpy as np
import pytest
import torch

import tritwise as tw
from tests.support import containers
from tests.support.models import YARN, as_bitnet, logits, random_model, worst_error

IDS = np.random.default_rng(0).integers(0, 301, 40).tolist()
FLOAT_ERROR = 2e-3  # the cache is float16
ROUNDED_ERROR = 5e-2  # activations are int8, and a tiny difference can flip the rounding of one
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def gguf(kind, head_kind=None, **options):
    return lambda model, folder: containers.write_gguf(model, folder / "m.gguf", kind, head_kind, **options)


def error(path, oracle, device="reference", activations=None):
    return worst_error(tw.load(path, device, activations=activations).logits(IDS), logits(oracle, IDS))


FLOAT_CONTAINERS = {
    "safetensors": ("float", containers.write_safetensors),
    "shards": ("float", partial(containers.write_safetensors, dtype=torch.bfloat16, shard_size="1MB")),
    "unpacked": ("ternary_128", partial(containers.write_safetensors, dtype=torch.float16)),
    "mlx-2bit": ("ternary_128", partial(containers.write_mlx, bits=2)),
    "mlx-1bit": ("binary", partial(containers.write_mlx, bits=1)),
    "f16": ("float", gguf("F16")),
    "q1_0": ("binary", gguf("Q1_0")),
    "q2_0": ("ternary_64", gguf("Q2_0")),
    "q2_0-legacy-split": ("ternary_128", gguf("Q2_0_g128", split=8)),
    "ptq1_0": ("ternary_128", gguf("PTQ1_0")),
    "tq1_0": ("ternary", gguf("TQ1_0")),
    "tq2_0": ("ternary", gguf("TQ2_0")),
}
BITNET_CONTAINERS = {
    "multiplying": partial(containers.write_packed_bitnet, linear_class="autobitlinear"),
    "dividing": containers.write_packed_bitnet,
    "i2_s": gguf("I2_S", "F16"),
    "iq2_bn": gguf("IQ2_BN", "F16"),
}


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("container", FLOAT_CONTAINERS)
def test_models_trained_with_float_activations(tmp_path, family, container):
    weights, write = FLOAT_CONTAINERS[container]
    model = random_model(family, weights)
    assert error(write(model, tmp_path), model, activations="float") < FLOAT_ERROR


@pytest.mark.parametrize("family", ["llama", "bitnet"])
@pytest.mark.parametrize("container", BITNET_CONTAINERS)
def test_models_trained_as_bitnets(tmp_path, family, container):
    model = random_model(family, "bitnet")
    path = BITNET_CONTAINERS[container](model, tmp_path)
    assert error(path, model, activations="float") < FLOAT_ERROR
    assert error(path, as_bitnet(model)) < ROUNDED_ERROR


def test_master_weights(tmp_path):
    model = random_model("bitnet")
    assert (
        error(containers.write_master_weights(model, tmp_path), as_bitnet(model, online=True)) < ROUNDED_ERROR
    )


def test_rounding_per_token_is_that_of_training(tmp_path):
    """An outlier makes the rule matter more than any flipped rounding does."""
    model = random_model("bitnet", "bitnet")
    model.model.layers[0].post_attention_layernorm.weight.data[0] = 512
    for projection in model.model.layers[0].mlp.gate_proj, model.model.layers[0].mlp.up_proj:
        projection.weight.data[:, 0] = 0
    path = BITNET_CONTAINERS["i2_s"](model, tmp_path)
    assert error(path, as_bitnet(model)) < error(path, model) / 3


@pytest.mark.parametrize(
    "rope",
    [LLAMA_3, {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}, YARN | {"attention_factor": 1.5}],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scaling(tmp_path, rope):
    model = random_model("llama", rope_parameters=rope)
    assert error(containers.write_safetensors(model, tmp_path), model) < FLOAT_ERROR


def test_rope_frequencies_in_a_tensor(tmp_path):
    model = random_model("llama", rope_parameters=LLAMA_3)
    divisors = 5e5 ** -(np.arange(32) / 32) / model.model.rotary_emb.inv_freq.numpy()
    path = gguf("F16", tensors={"rope_freqs.weight": np.float32(divisors)})(model, tmp_path)
    assert error(path, model) < FLOAT_ERROR


@pytest.mark.parametrize(
    ("family", "weights", "kind", "head_kind"),
    [
        ("qwen3", "binary", "Q1_0", None),
        ("llama", "ternary_128", "PQ2_0", None),
        ("bitnet", "bitnet", "I2_S", "F16"),
    ],
)
def test_default_settings_on_each_device(tmp_path, device, family, weights, kind, head_kind):
    model = random_model(family, weights)
    oracle = as_bitnet(model) if family == "bitnet" else model
    assert error(gguf(kind, head_kind)(model, tmp_path), oracle, device) < ROUNDED_ERROR
