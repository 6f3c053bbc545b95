import copy
import errno
import os
import sys
from dataclasses import replace
from unittest.mock import Mock

import gguf
import numpy as np
import psutil
import pytest
import torch

import tritwise as tw
from tests.support.containers import write_gguf, write_mlx, write_packed_bitnet, write_safetensors
from tests.support.hybrids import random_hybrid, write_hybrid_gguf, write_hybrid_mlx
from tests.support.models import YARN, as_bitnet, logits, random_model, worst_error
from tests.support.opening import assert_holds, read_all
from tests.text.vocabularies import byte_metadata
from tritwise.checkpoints.gguf_header import read_header
from tritwise.cli.app import run_command
from tritwise.export.matrices import TYPES
from tritwise.export.writer import write_gguf as write_keys
from tritwise.models.rope import rope
from tritwise.nn import pack_model, use_bitlinear

IDS = list(range(3, 20))
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def out(tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    return folder / "out.gguf"


def assert_same_model(source, converted):
    (before, weights), (after, kept) = read_all(source), read_all(converted)
    assert weights.keys() == kept.keys() and all(np.array_equal(weights[name], kept[name]) for name in kept)
    loose = {"norm_eps": after.config.norm_eps, "rope_scaling": after.config.rope_scaling}
    assert replace(before.config, **loose) == after.config
    assert np.float32(before.config.norm_eps) == after.config.norm_eps
    assert np.allclose(rope(before.config).frequencies, rope(after.config).frequencies, rtol=1e-6, atol=0)


def with_float32_scales(family):
    model = random_model(family, "bitnet")
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            parameter.data *= 1.2188548
    return model


@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "q1_0"])
def test_every_type_keeps_every_weight(tmp_path, out, kind):
    source = write_packed_bitnet(random_model("llama", "bitnet"), tmp_path, "autobitlinear")
    result = tw.convert(source, out, kind.upper())
    assert_same_model(source, out)
    assert result.types[kind] >= 14 and result.scale_error == 0 and list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(
    ("stored", "kind"), [("Q2_0_g128", "q2_0"), ("PQ2_0", None), ("TQ2_0_g128", "tq2_0")]
)
def test_files_of_forks_become_stock_ones(tmp_path, out, stored, kind):
    source = write_gguf(random_model("qwen3", "ternary"), tmp_path / "in.gguf", stored, split=9)
    assert tw.convert(source, out, kind).types == {kind or "q2_0": 15}
    assert_same_model(source, out)


@pytest.mark.parametrize(("weights", "kind"), [("binary", "f16"), ("ternary_64", "f16"), ("bitnet", "bf16")])
def test_floats_are_the_weights(tmp_path, out, weights, kind):
    source = write_safetensors(random_model("qwen3", weights), tmp_path)
    assert tw.convert(source, out, kind).types[kind] >= 14
    assert_same_model(source, out)


def test_mlx_and_a_loaded_model(tmp_path, out):
    source = write_mlx(random_model("qwen3", "binary"), tmp_path, 1)
    assert tw.convert(tw.load(source, "reference"), out).types == {"q1_0": 15}
    assert_same_model(source, out)


@pytest.mark.parametrize("head", ["Q8_0", "Q4_0", "BF16"])
def test_other_matrices_keep_their_type(tmp_path, out, head):
    source = write_gguf(random_model("llama", "bitnet"), tmp_path / "in.gguf", "I2_S", head)
    assert tw.convert(source, out, "tq1_0").types == {"tq1_0": 14, head.lower(): 2}
    assert_same_model(source, out)


def test_the_gguf_package_reads_the_same(tmp_path, out):
    model = random_model("llama", "ternary")
    tw.convert(model, out, "tq2_0")
    ours, theirs = gguf.GGUFReader(out), gguf.GGUFReader(write_gguf(model, tmp_path / "theirs.gguf", "TQ2_0"))
    assert {t.name: t.data.tobytes() for t in ours.tensors} == {
        t.name: t.data.tobytes() for t in theirs.tensors
    }
    for key, field in theirs.fields.items():
        if key.startswith("llama."):
            assert (ours.fields[key].types, ours.fields[key].contents()) == (field.types, field.contents())


def test_values_of_every_kind_survive(out):
    keys = {
        "a": [["x"], ["é", ""]],
        "b": -3,
        "c": 1 << 40,
        "d": True,
        "e": 0.5,
        "f": 1e300,
        "g": [],
        "h": -(1 << 40),
    }
    write_keys(out, keys | {"array": np.arange(3, dtype=np.int16)}, [], False)
    read = read_header(out).metadata
    assert read.pop("array").dtype == np.int16 and read == keys


@pytest.mark.parametrize("family", ["llama", "bitnet"])
def test_one_float32_scale_is_kept_apart_or_rounded_if_asked(tmp_path, out, family):
    source = write_gguf(with_float32_scales(family), tmp_path / "in.gguf", "I2_S", "F16")
    assert tw.convert(source, out, "q2_0").scale_error == 0
    assert_same_model(source, out)
    assert read_header(out).metadata["general.architecture"] == {"bitnet": "bitnet-b1.58"}.get(family, family)
    tw.convert(out, out, "tq2_0", overwrite=True)
    assert_same_model(source, out)

    reported = tw.convert(source, out, "q2_0", round_scales=True, overwrite=True).scale_error
    before, after = read_all(source)[1], read_all(out)[1]
    worst = max(np.abs(after[name] - before[name]).max() / np.abs(before[name]).max() for name in before)
    assert 0 < reported < 2**-11 and worst == pytest.approx(reported, rel=1e-3)
    assert not any(entry.name.endswith(".scale") for entry in read_header(out).entries)


def test_what_a_type_cannot_hold_is_refused_with_the_way_out(out):
    rows = use_bitlinear(random_model("llama"), group_size=None)
    cases = [
        (rows, "q2_0", r"not a float16 value.*--round-scales.*at most 0\.0\d+%.*iq2_bn, f32"),
        (random_model("llama", "ternary_64"), "tq2_0", r"Instead, choose a type that holds it: q2_0, f16"),
        (random_model("llama", "ternary"), "q1_0", r"blk\.0\.attn_q\.weight as q1_0"),
        (random_model("llama"), "q2_0", "no ternary or 1-bit weights"),
    ]
    for model, kind, message in cases:
        with pytest.raises(tw.FormatError, match=message):
            tw.convert(model, out, kind)
    rows.model.layers[0].mlp.up_proj.weight.data *= 1e8
    with pytest.raises(tw.FormatError, match="outside the range"):
        tw.convert(rows, out, "q2_0", round_scales=True)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    "scaling",
    [
        LLAMA3,
        YARN | {"attention_factor": 1.5},
        YARN | {"beta_fast": 8.0},
        {"rope_type": "linear", "factor": 2.0},
    ],
    ids=["llama3", "yarn", "yarn_beta", "linear"],
)
def test_rope_scaling(tmp_path, out, scaling):
    model = random_model("llama", rope_parameters={"rope_theta": 1e4} | scaling)
    tw.convert(write_safetensors(model, tmp_path, torch.bfloat16), out)
    assert worst_error(tw.load(out, "reference", activations="float").logits(IDS), logits(model, IDS)) < 2e-3


@pytest.mark.parametrize("container", ["gguf", "mlx", "rotated_mlx", "memory"])
def test_hybrids(tmp_path, out, container):
    model = random_hybrid()
    if container == "gguf":
        source = write_hybrid_gguf(model, tmp_path / "in.gguf", block=128)
    else:
        source = write_hybrid_mlx(model, tmp_path, 128 if container == "rotated_mlx" else None)
    tw.convert(model if container == "memory" else source, out, "q2_0")
    before, after = (tw.load(path, "reference", activations="float").logits(IDS) for path in (source, out))
    assert worst_error(after, before) < 5e-4  # another order of heads is another order of sums


@pytest.mark.parametrize("family", ["llama", "qwen3", "bitnet"])
def test_a_trained_model_in_memory_gives_its_logits(out, family):
    model = use_bitlinear(random_model(family), group_size=64, scale_dtype=torch.float16)
    tw.convert(model, out, "q2_0")
    loaded = tw.load(out, "reference")
    assert loaded.config.rule == "int8_per_token"
    assert worst_error(loaded.logits(IDS), logits(model, IDS)) < 3e-2  # inputs on a threshold may differ
    written = out.read_bytes()
    tw.convert(torch.compile(pack_model(model)), out, "q2_0", overwrite=True)
    assert out.read_bytes() == written


def test_the_rule_is_recorded_even_where_it_would_be_inferred_otherwise(out):
    model = random_model("bitnet", "bitnet", hidden_act="silu")
    for source, rule in (model, "float"), (as_bitnet(model), "int8_per_token"):
        tw.convert(source, out, "i2_s", overwrite=True)
        config = assert_holds(out, model).config
        assert (config.rule, config.gate) == (rule, "silu")


def test_models_that_a_file_cannot_hold_are_refused(out):
    peft = pytest.importorskip("peft")
    model = random_model("llama", "ternary")
    diverged = copy.deepcopy(model)
    diverged.model.norm.weight.data[0] = torch.nan
    cases = [
        (use_bitlinear(copy.deepcopy(model), skip="down_proj"), "one rule"),
        (use_bitlinear(random_model("llama"), skip="k_proj"), "only some are quantised"),
        (peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig()), "adapters"),
        (random_model("llama", hidden_act="relu2"), "relu2"),
        (random_model("llama", attention_bias=True), "attention_bias"),
        (diverged, "not finite"),
        (torch.nn.Linear(2, 2), "transformers"),
    ]
    for source, message in cases:
        with pytest.raises(tw.TritwiseError, match=message):
            tw.convert(source, out)


def test_a_loaded_model_is_converted_as_it_was_opened(tmp_path, out):
    model = random_model("llama", "ternary")
    for source in write_safetensors(model, tmp_path), write_gguf(model, tmp_path / "in.gguf"):
        tw.convert(loaded := tw.load(source, "reference", context=64), out, overwrite=True)
        assert_same_model(source, out)
    write_gguf(random_model("llama", "ternary"), source, "TQ2_0")
    with pytest.raises(tw.ModelError, match="has changed"):
        tw.convert(loaded, out, overwrite=True)


def test_nothing_is_overwritten_or_left_behind(out):
    model = random_model("llama", "ternary")

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(tw.ArgumentError, match="exists"):  # another program takes the name meanwhile
        tw.convert(model, out, progress=lambda *_: out.write_bytes(b"theirs"))
    with pytest.raises(tw.ArgumentError, match="exists"):
        tw.convert(model, out)
    with pytest.raises(KeyboardInterrupt):
        tw.convert(model, out, overwrite=True, progress=interrupt)
    assert list(out.parent.iterdir()) == [out] and out.read_bytes() == b"theirs"
    for path, message in (out.parent, "not a file"), (out.parent / "no" / "x.gguf", "does not exist"):
        with pytest.raises(tw.ArgumentError, match=message):
            tw.convert(model, path, overwrite=True)


def test_a_full_disk_is_named_and_leaves_nothing(out, monkeypatch):
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(OSError, match=r"No space left.*out\.gguf'$"):
        tw.convert(random_model("llama", "ternary"), out)
    assert not list(out.parent.iterdir())


@pytest.mark.skipif(sys.platform == "darwin", reason="psutil cannot list maps there")
def test_a_source_is_unmapped_before_it_is_replaced_as_windows_demands(out, monkeypatch):
    write_gguf(random_model("llama"), out, "F16")
    mapped = []
    monkeypatch.setattr(
        os, "replace", lambda *_: mapped.extend(each.path for each in psutil.Process().memory_maps())
    )
    tw.convert(out, out, overwrite=True)
    assert mapped and str(out) not in mapped


def test_the_command(tmp_path, out, capsys):
    keys = byte_metadata(merges=None) | {"general.license": "mit"}
    source = write_gguf(with_float32_scales("llama"), tmp_path / "in.gguf", "IQ2_BN", "F16", keys=keys)

    def run(*options):
        with pytest.raises(SystemExit) as exited:
            run_command(["convert", str(source), str(out), *options])
        return exited.value.code, "".join(capsys.readouterr())

    code, text = run("--type", "q2_0")
    assert code == 0 and "14 q2_0" in text and "No weight was changed" in text
    kept = read_header(out).metadata
    assert all(np.array_equal(kept[key], value) for key, value in keys.items())
    for options, words in (["--type", "q2_0"], "--overwrite"), (["--type", "q9", "--overwrite"], "tq1_0"):
        code, text = run(*options)
        assert code == 1 and words in text and text.count("\n") == 1
    code, text = run("--type", "tq2_0", "--round-scales", "--overwrite")
    assert code == 0 and "relative error of at most" in text
