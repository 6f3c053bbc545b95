"""A folder from `save_pretrained` gives the logits of the model that was saved."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tritwise as tw
from tests.support.hybrids import random_hybrid
from tests.support.models import logits, random_model, worst_error
from tests.support.opening import assert_refused, read_all
from tritwise.nn import BitLinear, pack_model, use_bitlinear

IDS = list(range(3, 20))
UP = "model.layers.0.mlp.up_proj"


def assert_runs_as_saved(model, folder):
    model.save_pretrained(folder)
    expected, weights = read_all(tw.convert(model, folder / "memory.gguf").path)
    converted = tw.convert(folder, folder / "saved.gguf").path
    for source in folder, converted:
        checkpoint, actual = read_all(source)
        assert checkpoint.config.rule == expected.config.rule and actual.keys() == weights.keys()
        for name in weights.keys() if not checkpoint.config.recurrence or source is converted else ():
            np.testing.assert_allclose(actual[name], weights[name], rtol=1e-6, err_msg=name)
    assert worst_error(tw.load(folder, "reference").logits(IDS), logits(model, IDS)) < 4e-2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "binary", "group_size": 128, "scale_dtype": torch.float16},
        {"group_size": None, "activations": "float"},
        {"skip": "down_proj", "scale_dtype": torch.float16},
    ],
    ids=str,
)
def test_a_model_in_training(tmp_path, options):
    assert_runs_as_saved(use_bitlinear(random_model("llama"), **options), tmp_path)


def test_a_hybrid_in_training(tmp_path):
    assert_runs_as_saved(use_bitlinear(random_hybrid("float"), activations="float"), tmp_path)


def test_a_packed_model(tmp_path):
    assert_runs_as_saved(pack_model(use_bitlinear(random_model("qwen3"), group_size=64)), tmp_path)


def test_a_layer_placed_by_hand(tmp_path):
    model = random_model("llama")
    model.model.layers[1].mlp.down_proj = BitLinear(512, 256)
    assert_runs_as_saved(model, tmp_path)


def test_training_resumes_from_either_kind_of_state(tmp_path):
    plain, trained = random_model("llama", seed=1), use_bitlinear(random_model("llama"))
    trained.save_pretrained(tmp_path)
    resumed = use_bitlinear(type(plain).from_pretrained(tmp_path))
    assert np.array_equal(logits(resumed, IDS), logits(trained, IDS))
    resumed.load_state_dict(trained.state_dict())
    resumed.load_state_dict(plain.state_dict())
    assert np.array_equal(logits(resumed, IDS), logits(use_bitlinear(plain), IDS))


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("rounding", torch.tensor([3, 0, 0, 2]), "no BitLinear"),
        ("rounding", torch.tensor([2, 0, 0, 0]), "one rule"),
        ("rounding", torch.tensor([2.0, 0, 0, 2]), "must be i64"),
        ("coding", torch.tensor([0, 2, 1, 0, 2]), "no PackedLinear"),
        ("scales", torch.ones(3, 1), "needs (512, 1)"),
    ],
)
def test_a_damaged_layer_is_refused(tmp_path, name, value, words):
    model = use_bitlinear(random_model("llama"))
    (model if name == "rounding" else pack_model(model)).save_pretrained(tmp_path)
    tensors = {key: each.clone() for key, each in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {f"{UP}.{name}": value}, tmp_path / "model.safetensors")
    assert_refused(tmp_path, words)


def test_an_adapter_in_the_folder_is_not_passed_over(tmp_path):
    peft = pytest.importorskip("peft")
    model = random_model("llama")
    model.save_pretrained(tmp_path)
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path)
    assert_refused(tmp_path, "adapter")
