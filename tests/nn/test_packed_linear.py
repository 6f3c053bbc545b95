import copy
import io
import multiprocessing
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.integrations import bitnet

import tritwise as tw
from tests.nn.rule import error
from tests.support.containers import write_packed_bitnet
from tests.support.models import as_bitnet, logits, random_model, worst_error
from tritwise.coded import CodedMatrix
from tritwise.nn import BitLinear, PackedLinear, pack_model, use_bitlinear
from tritwise.nn.head import Head
from tritwise.torch_ops import on_cpu, packed

IDS = list(range(3, 20))


def layer_on(device):
    matrix = tw.quantize(torch.randn(45, 256, device=device))
    return PackedLinear.from_matrix(matrix, torch.randn(45, device=device), "int8_per_token")


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, PackedLinear)]


def test_the_state_has_the_documented_layout():
    weights = torch.tensor([[0.5, -0.5, 0, 0.5, -0.5]])
    state = PackedLinear.from_matrix(tw.quantize(weights, group_size=None), None, "int8").state_dict()
    expected = {"weight": [[0b10_01_00_10, 0]], "scales": [[0.5]], "coding": [5, 2, 1, 5, 1]}
    assert {name: tensor.tolist() for name, tensor in state.items()} == expected


def test_the_state_survives_files_and_devices(on):
    layer, x = layer_on(on), torch.randn(33, 256, device=on)
    torch.save(layer.state_dict(), file := io.BytesIO())
    file.seek(0)
    for state in torch.load(file), safetensors.torch.load(safetensors.torch.save(layer.state_dict())):
        fresh = PackedLinear(256, 45, True, activations="float")
        assert not fresh(x.cpu()).any()
        fresh.load_state_dict(state)
        assert torch.equal(fresh.to(on)(x), layer(x))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert error(copy.deepcopy(layer).cpu()(x.cpu()), layer(x).cpu()) < 1e-6


def test_wide_codes_with_minimums(on):
    rng = np.random.default_rng(0)
    scales, minimums = rng.random((2, 5, 3), np.float32)
    matrix = CodedMatrix(rng.integers(0, 256, (5, 48), np.uint8), scales, 96, 4, 0, 32, minimums)
    layer, x = PackedLinear(96, 5, device=on), torch.randn(3, 96, device=on, requires_grad=True)
    layer.load_state_dict(PackedLinear.from_matrix(tw.PackedMatrix(matrix)).state_dict())
    layer(x).sum().backward()
    assert error(x.grad[0].cpu(), torch.from_numpy(matrix.dequantize()).sum(0)) < 1e-6


@pytest.mark.parametrize(
    ("columns", "kind", "group"),
    [
        (77, "ternary", None),
        (400, "ternary", 128),
        (400, "binary", 128),
        (72, "binary", 16),
        (96, "ternary", 48),
    ],
)
def test_the_floats_of_the_backward_pass_are_the_weights(on, columns, kind, group):
    layer = PackedLinear.from_matrix(tw.quantize(torch.randn(45, columns, device=on), kind, group))
    for dtype in torch.bfloat16, torch.float32, torch.float16:
        expected = torch.from_numpy(layer.matrix.dequantize()).to(on, dtype)
        assert torch.equal(layer.to(dtype).weight.floats(), expected)


def test_autocast_and_gradients_agree_with_the_op(on):
    layer, x = layer_on(on).requires_grad_(), torch.randn(3, 11, 256, device=on, requires_grad=True)
    with torch.autocast(on, torch.bfloat16):
        ours = layer(x)
        with torch.no_grad():
            assert torch.equal(layer(x), ours)
    op = packed.packed_linear(x, *packed.flatten(layer.matrix), layer.bias, layer.activations, torch.bfloat16)
    grads = (torch.autograd.grad(y.relu_().sum(), [x, layer.bias]) for y in (ours, op))
    assert torch.equal(ours, op) and all(map(torch.equal, *grads))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere layers always use our own threads")
def test_layers_run_on_pytorchs_threads_if_there_are_as_many(monkeypatch):
    layer, x = pack_model(BitLinear(256, 2048)), torch.randn(33, 256)
    pool, teams, before = on_cpu._pytorchs_pool(), [], (torch.get_num_threads(), tw.get_threads())
    parallel = pool._parallel
    monkeypatch.setattr(
        pool, "_parallel", lambda *arguments: (teams.append(arguments[2]), parallel(*arguments))
    )
    try:
        for theirs, ours in (2, 2), (1, 2), (3, 3):
            torch.set_num_threads(theirs)
            tw.set_threads(ours)
            assert torch.equal(layer(x), tw.linear(x, layer.matrix, None, layer.activations))
    finally:
        torch.set_num_threads(before[0])
        tw.set_threads(before[1])
    assert teams == [2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere layers always use our own threads")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    layer, x = pack_model(BitLinear(256, 2048)), torch.randn(33, 256)
    expected = layer(x).numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(layer(x).numpy(), expected)
    )
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_a_float_head_keeps_its_weights_and_its_results():
    model = pack_model(random_model("qwen3", "ternary"))
    head = model.lm_head
    assert type(head) is Head and head.weight is model.get_input_embeddings().weight
    x = torch.randn(1, 1, head.in_features)
    expected = nn.functional.linear(x, head.weight)
    with torch.no_grad():
        assert torch.equal(head(x), tw.linear(x, head.weight)) and error(head(x), expected) < 1e-6
    assert head(x).requires_grad and torch.equal(head(x), expected)
    assert type(pack_model(random_model("qwen3", "ternary"), skip="lm_head").lm_head) is nn.Linear
    assert type(pack_model(random_model("qwen3")).lm_head) is nn.Linear


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weight", lambda codes: codes[:-1]),
        ("weight", lambda codes: codes.float()),
        ("scales", lambda scales: scales.bfloat16()),
        ("scales", lambda scales: scales / 0),
        ("coding", lambda coding: coding + 1),
        ("coding", lambda coding: coding[:2]),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(name, damage):
    layer, state = layer_on("cpu"), layer_on("cpu").state_dict()
    matrix = layer.matrix
    with pytest.raises(RuntimeError, match=name):
        layer.load_state_dict(state | {name: damage(state[name])})
    assert layer.matrix is matrix
    del state[name]
    assert layer.load_state_dict(state, strict=False).missing_keys == [name]


def test_a_change_of_type_leaves_the_scales(on):
    layer = pack_model(BitLinear(256, 45, True, on))
    before = layer.matrix.dequantize()
    assert layer.bfloat16().weight.dtype is layer.bias.dtype is torch.bfloat16
    assert np.array_equal(layer.matrix.dequantize(), before)
    with pytest.raises(tw.DeviceError, match="meta"):
        layer.to("meta")


def test_the_weight_can_be_read_but_not_written(on):
    layer = layer_on(on)
    assert torch.equal((layer.weight * 1).cpu(), torch.from_numpy(layer.matrix.dequantize()))
    changes = [
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight.detach().zero_(),
        lambda: setattr(layer.weight, "data", torch.zeros(45, 256)),
        lambda: setattr(layer, "weight", nn.Parameter(torch.zeros(45, 256))),
        lambda: layer.weight.__setitem__(0, 1),
    ]
    for change in changes:
        with pytest.raises(tw.ArgumentError, match="cannot be changed"):
            change()


@pytest.mark.parametrize("options", [{}, {"kind": "binary", "group_size": 32}], ids=str)
def test_packing_a_trained_layer_changes_nothing(on, options):
    layer, x = BitLinear(384, 45, True, on, **options), torch.randn(3, 11, 384, device=on, requires_grad=True)
    ours, theirs = pack_model(layer)(x), layer(x)
    assert error(ours, theirs) < 1e-6
    assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, theirs))) < 1e-6


@pytest.mark.parametrize("kind", ["packed", "offline", "online"])
def test_transformers_layers_with_bias_and_norm(kind):
    levels = torch.randint(-1, 2, (64, 256))
    if kind == "packed":
        layer = bitnet.BitLinear(256, 64, True, dtype=torch.float32, use_rms_norm=True)
        layer.weight = bitnet.pack_weights(levels)
    else:
        layer = bitnet.AutoBitLinear(256, 64, True, online_quant=kind == "online", use_rms_norm=True)
    if kind == "offline":
        layer.weight.data = levels.float()
    if kind != "online":
        layer.weight_scale.fill_(1.7)
    layer.bias.data.normal_()
    layer.rms_norm.weight.data.uniform_()
    x = torch.randn(5, 256)
    with torch.compiler.set_stance("force_eager"):
        assert isinstance(ours := pack_model(layer), PackedLinear) and error(ours(x), layer(x)) < 1e-5


@pytest.mark.parametrize("linear_class", [None, "autobitlinear"])
def test_a_bitnet_from_pretrained_generates_the_same(tmp_path, linear_class):
    folder = write_packed_bitnet(random_model("bitnet", "bitnet"), tmp_path, linear_class)
    with torch.compiler.set_stance("force_eager"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected, text = logits(model, IDS), model.generate(torch.tensor([IDS]), max_new_tokens=4)
    assert len(packed_names(pack_model(model))) == 14
    assert worst_error(logits(model, IDS), expected) < 2e-2  # an input on a threshold may round either way
    assert torch.equal(model.generate(torch.tensor([IDS]), max_new_tokens=4), text)


def test_only_what_is_ternary_is_packed_unless_asked():
    model = random_model("llama", "ternary_128")
    model.model.layers[0].mlp.up_proj.weight.data[-1, -1] += 1e-3
    model.model.layers[1].mlp.up_proj.weight.data.zero_()
    expected = logits(model, IDS)
    assert len(packed_names(pack_model(model, skip="k_proj"))) == 11
    assert worst_error(logits(model, IDS), expected) < 1e-5
    assert len(packed_names(pack_model(model, round_to="ternary"))) == 15

    assert not packed_names(pack_model(floats := random_model("llama")))
    assert "lm_head" not in packed_names(pack_model(floats, round_to="binary"))
    assert "lm_head" not in packed_names(pack_model(random_model("qwen3", "ternary")))  # it is tied


def test_a_failure_leaves_the_model_as_it_was():
    model = nn.Sequential(BitLinear(32, 32), BitLinear(32, 32))
    model[1].weight.data[0, 0] = torch.inf
    for options, message in ({}, "diverged"), ({"skip": "lm_haed"}, "matches nothing"):
        with pytest.raises(tw.ArgumentError, match=message):
            pack_model(model, **options)
    assert not packed_names(model)


def test_from_pretrained_refuses_a_packed_model_instead_of_leaving_it_random(tmp_path):
    pack_model(random_model("llama", "ternary")).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_use_bitlinear_keeps_parameters_and_follows_transformers():
    model = random_model("bitnet")
    expected, parameters = logits(as_bitnet(model, online=True), IDS), dict(model.named_parameters())
    assert all(parameters[name] is each for name, each in use_bitlinear(model).named_parameters())
    assert type(model.lm_head) is nn.Linear and worst_error(logits(model, IDS), expected) < 2e-2


@pytest.mark.parametrize("dora", [False, True])
def test_lora_trains_on_top_as_it_does_on_floats(tmp_path, dora):
    peft = pytest.importorskip("peft")
    base, ids, losses = random_model("llama", "ternary"), torch.tensor([IDS]), []
    for model in copy.deepcopy(base), pack_model(base):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", use_dora=dora))
        optimiser, history = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1), []
        for _ in range(3):
            optimiser.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimiser.step()
            history.append(loss.item())
        losses.append(history)
    assert losses[1] == pytest.approx(losses[0], rel=1e-4) and losses[1][-1] < losses[1][0]
    model.save_pretrained(tmp_path)
    with pytest.raises(tw.ArgumentError, match="cannot be changed"):
        model.merge_and_unload()
