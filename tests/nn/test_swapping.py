"""What `use_bitlinear` replaces, and what the new layers keep."""

import pytest
import torch
from torch import nn

import tritwise as tw
from tests.support.models import as_bitnet, logits, random_model, worst_error
from tritwise.nn import BitLinear, pack_model, use_bitlinear


def recipes(model):
    return [tuple(module.recipe) for module in model.modules() if isinstance(module, BitLinear)]


def test_options_reach_layers_that_round_already():
    model = as_bitnet(random_model("bitnet"), online=True)
    before = logits(model, range(9))
    assert recipes(use_bitlinear(model)) == [(2, 0, False)] * 14
    assert worst_error(logits(model, range(9)), before) < 3e-2
    assert recipes(use_bitlinear(model, kind="binary", group_size=64)) == [(1, 64, False)] * 14
    assert recipes(use_bitlinear(model)) == [(1, 64, False)] * 14


def test_a_model_with_nothing_to_train_is_refused():
    for model in nn.Conv1d(4, 4, 1), pack_model(use_bitlinear(random_model("llama"))):
        with pytest.raises(tw.ArgumentError, match=r"no nn\.Linear"):
            use_bitlinear(model)


def test_hooks_stay():
    model = nn.Sequential(nn.Linear(64, 3))
    handle = model[0].register_forward_hook(lambda layer, inputs, output: output * 0)
    for swap in use_bitlinear, pack_model:
        assert not swap(model)(torch.ones(1, 64)).any()
    handle.remove()
    assert model(torch.ones(1, 64)).all()
