"""What is left out of Qwen3.5's files and what is refused. `tests/oracles` checks their logits."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.containers import edit_config, write_safetensors
from tests.support.hybrids import random_hybrid, write_hybrid_gguf, write_hybrid_mlx
from tests.support.opening import assert_refused, read_all
from tritwise.checkpoints import open_checkpoint
from tritwise.checkpoints.gguf_config import draft_test, read_config
from tritwise.checkpoints.gguf_tensors import read_headers, stored_tensors
from tritwise.checkpoints.hadamard import gguf_rotations
from tritwise.checkpoints.hub import HubName
from tritwise.checkpoints.problems import Problem
from tritwise.errors import ModelError
from tritwise.models.decoder import record
from tritwise.models.synthetic import SHAPES

SIGNS = "language_model.lm_head.signs"
OUTPUTS = ["blk.0.ssm_out.weight", "blk.2.ssm_out.weight"]


@pytest.fixture(scope="module")
def model():
    return random_hybrid()


@pytest.fixture(scope="module")
def headers(model, tmp_path_factory):
    return read_headers(write_hybrid_gguf(model, tmp_path_factory.mktemp("hybrid") / "m.gguf", block=128))


def test_a_draft_block_is_left_out_whatever_its_type(model, tmp_path):
    keys = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    keys["qwen35.attention.recurrent_layers"] = [True, False, True, False]
    tensors = {"blk.3.nextn.eh_proj.weight": (13, (1, 256), bytes(176))}  # Q5_K
    checkpoint, _ = read_all(
        write_hybrid_gguf(model, tmp_path / "m.gguf", block=128, keys=keys, tensors=tensors)
    )
    assert checkpoint.config.layers == 3 and "draft block" in checkpoint.notes[0]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.version", 3),
        ("prism.hadamard.version", 2),
        ("prism.hadamard.version", None),
        ("prism.hadamard.tied_output", True),
        ("prism.hadamard.transform", "paley"),
        ("prism.hadamard.axis", "output"),
        ("prism.hadamard.block_size", 96),
        ("prism.hadamard.sign_mode", "seeded"),
        ("prism.hadamard.sign_widths", [256]),
        ("prism.hadamard.sign_widths", [128, 512, 512]),
        ("prism.hadamard.weight_names", ["blk.9.ffn_up.weight"]),
        ("prism.hadamard.inverse_weight_names", ["output.weight"]),
        ("prism.hadamard.permutation", "reversed"),
        ("prism.fourier.version", 1),
        ("qwen35.ssm.conv_kernel", 3),
        ("qwen35.ssm.inner_size", 512),
        ("qwen35.nextn_predict_layers", 3),
        ("qwen35.attention.recurrent_layers", [True, False, False]),
        ("qwen35.expert_count", 8),
    ],
    ids=str,
)
def test_keys_are_refused_by_name(model, tmp_path, key, value):
    assert_refused(write_hybrid_gguf(model, tmp_path / "m.gguf", block=128, keys={key: value}), key)


@pytest.mark.parametrize(
    ("keys", "tensors", "word"),
    [
        ({"prism.hadamard.block_size": 256}, {}, "blocks of 256"),
        ({"prism.hadamard.sign_values": [0] * 1152}, {}, "1 or -1"),
        ({"prism.hadamard.weight_names": ["blk.0.attn_norm.weight"]}, {}, "does not fit"),
        ({"prism.hadamard.weight_names": ["output.weight"]}, {}, "gdn_v_grouped"),
        ({"prism.hadamard.weight_names": ["blk.0.ffn_up.weight", *OUTPUTS]}, {}, "alike"),
        ({}, {"blk.0.ssm_a": np.ones(6, np.float32)}, "ssm_a"),
        ({}, {"blk.0.ssm_dt.bias": np.ones(5, np.float32)}, "shape"),
    ],
)
def test_what_does_not_fit_together_is_refused(model, tmp_path, keys, tensors, word):
    path = write_hybrid_gguf(model, tmp_path / "m.gguf", block=128, keys=keys, tensors=tensors)
    with pytest.raises(ModelError, match=word):
        record(open_checkpoint(path))


VALUES = st.one_of(
    st.none(), st.booleans(), st.integers(-2, 2**40), st.floats(), st.text(max_size=3),
    st.lists(st.text(max_size=3), max_size=2), st.lists(st.integers(-2, 2**62), max_size=3).map(np.array),
)  # fmt: skip


@given(st.data())
def test_any_value_of_a_key_is_read_or_refused(headers, data):
    stored, metadata = stored_tensors(headers), headers[0].metadata
    for key in filter(lambda key: key.startswith(("prism.", "qwen35.")), metadata):
        changed = metadata | {key: data.draw(VALUES)}
        try:
            rotations, _ = gguf_rotations(changed, stored, draft_test(changed))
            read_config(changed, stored)
        except Problem as problem:
            assert "\n" not in str(problem)
        else:
            assert all(each.signs.shape == stored[name].shape[1:] for name, each in rotations.items())


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"schema_version": 3}, "schema_version"),
        ({"gdn_activation_layout": "tiled"}, "gdn_activation_layout"),
        ({"modules": []}, "modules"),
        ({"modules": [{"path": "lm_head", "block": 100}]}, "block"),
        ({"modules": [{"path": "model.head", "block": 128}]}, "model.head"),
        ({"model_type": "qwen3_5"}, "signs"),
        ({"tensors": {SIGNS: None}}, "lm_head.signs"),
        ({"tensors": {SIGNS: np.full(256, 0.5, np.float32)}}, "1 or -1"),
    ],
)
def test_mlx_packs_are_refused_by_name(model, tmp_path, changes, word):
    assert_refused(write_hybrid_mlx(model, tmp_path, 128, **changes), word)


def test_safetensors_settings_are_refused_by_name(model, tmp_path):
    original = (write_safetensors(model, tmp_path) / "config.json").read_text()
    for key, value in {
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 2,
        "attn_output_gate": False,
        "output_gate_type": "sigmoid",
        "num_experts": 4,
        "hadamard_config": "hadamard.json",
    }.items():
        edit_config(tmp_path, **{key: value})
        assert_refused(tmp_path, key)
        (tmp_path / "config.json").write_text(original)
    (tmp_path / "hadamard_packing.json").write_text(json.dumps({"tensors": []}))
    assert_refused(tmp_path, "hadamard_packing.json", "rotated")


def test_short_names():
    assert HubName.parse("bonsai2-2b").repo == "prism-ml/Ternary-Bonsai-2-2B-gguf"
    assert HubName.parse("bonsai-27b").repo == "prism-ml/Bonsai-27B-gguf"


def test_shapes_are_those_of_the_released_models(test_data):
    assert sum(np.prod(tensor.shape) for tensor in SHAPES["bonsai2-2b"]().tensors.values()) == 1_881_825_088
    large = SHAPES["bonsai2-27b"]()
    assert len(large.rotations) == 401 + 1  # and the embedding
    rows = [line.split("\t") for line in (test_data / "bonsai_q1_0_tensors.tsv").read_text().splitlines()]
    released = {row[1]: tuple(map(int, row[3].split(",")))[::-1] for row in rows if "27B" in row[0]}
    assert len(released) > 40 and released == {name: large.tensors[name].shape for name in released}
