"""The kernels on the weights and real activations of SmolLM2-135M-Instruct.

`python -m tests.kernels.test_real_layer FILE.npz` saves them for a machine that is offline, where
TRITWISE_REAL_LAYER then names the file.
"""

import os
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tritwise as tw
from tests.runtime.published import smollm_folder
from tritwise.arrays import to_host
from tritwise.backends.reference import kernels
from tritwise.conformance.case import require_close

LAYER = 11  # its down projection sees the model's largest outliers
PROJECTIONS = ["self_attn.q_proj", "mlp.down_proj"]
TEXT = (
    "Sunlight holds every colour, but the molecules of the air scatter short waves far more than long ones. "
    "So blue light reaches us from the whole sky, while at dusk, after a longer path, mostly red is left. "
) * 3


def record_layer():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, found = AutoModelForCausalLM.from_pretrained(smollm_folder(), dtype=torch.float32), {}
    for name in PROJECTIONS:
        layer = model.model.layers[LAYER].get_submodule(name)
        found[f"{name}.w"] = layer.weight.detach().numpy().astype(bfloat16).view(np.uint16)
        layer.register_forward_pre_hook(lambda _, x, name=name: found.update({f"{name}.x": x[0][0].numpy()}))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(smollm_folder())(TEXT, return_tensors="pt"))
    return found


@pytest.fixture(scope="module")
def recorded():
    saved = os.environ.get("TRITWISE_REAL_LAYER")
    return dict(np.load(saved)) if saved else record_layer()


@pytest.fixture(params=PROJECTIONS)
def layer(request, recorded):
    return recorded[f"{request.param}.x"][:96], recorded[f"{request.param}.w"].view(bfloat16)


def in_calls_of(m, x, w, device, rule="float"):
    parts = [tw.linear(tw.to_device(x[i : i + m], device), w, activations=rule) for i in range(0, len(x), m)]
    return np.concatenate([to_host(part) for part in parts])


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("m", [1, 4, 96])
@pytest.mark.parametrize("group_size", [128, None])
@pytest.mark.parametrize("kind", ["ternary", "binary"])
def test_each_rule_keeps_its_promise(device, layer, kind, group_size, m):
    x, w = layer[0], tw.quantize(layer[1], kind, group_size).to(device)
    exact, per_32, per_token = (kernels.linear(x, w.coded(), None, rule) for rule in tw.ops.RULES)
    assert row_errors(in_calls_of(m, x, w, device), exact).max() <= 1e-5
    assert row_errors(in_calls_of(m, x, w, device, "int8_per_token"), per_token).max() <= 1e-5
    ours, theirs = row_errors(in_calls_of(m, x, w, device, "int8"), exact), row_errors(per_32, exact)
    assert np.linalg.norm(ours) <= 1.02 * np.linalg.norm(theirs)


@pytest.mark.parametrize("m", [1, 4, 96])
def test_bf16_weights(device, layer, m):
    x, w = layer
    assert row_errors(in_calls_of(m, x, tw.to_device(w, device), device), kernels.linear(x, w)).max() <= 1e-5


def test_matmul_and_norms(device, layer):
    x, w = layer[0], layer[1].astype(np.float32)
    rows = tw.to_device(x, device)
    require_close(tw.matmul(rows, tw.to_device(w, device).T), kernels.linear(x, w), 2e-6)
    require_close(tw.layer_norm(rows), kernels.norm(x, None, None, 1e-5, True), 2e-6)
    require_close(tw.rms_norm(rows), kernels.norm(x, None, None, 1e-5, False), 2e-6)


if __name__ == "__main__":
    np.savez(sys.argv[1], **record_layer())
