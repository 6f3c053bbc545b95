"""Paths, folders and Hub names. The Hub is a stand-in here; `tests/oracles` uses the real one."""

import errno
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.containers import write_gguf, write_safetensors
from tests.support.opening import assert_holds, assert_refused, read_all
from tritwise.checkpoints import open_checkpoint
from tritwise.checkpoints.choice import choose
from tritwise.checkpoints.problems import Problem
from tritwise.errors import DTypeError

BONSAI = [f"Ternary-Bonsai-8B-{label}.gguf" for label in ("F16", "Q2_0", "Q2_0_g64", "PQ2_0", "mmproj-Q8_0")]
SPLIT = ["q/m-TQ2_0-00001-of-00002.gguf", "q/m-TQ2_0-00002-of-00002.gguf"]


class FakeHub:
    def __init__(self, root):
        self.repo, self.snapshot = root / "repo", root / "cache" / "snapshot"
        self.repo.mkdir()
        self.snapshot.mkdir(parents=True)
        self.failure, self.asked, self.interrupt = None, [], False

    def model_info(self, repo, **_):
        self.asked.append(repo)
        if self.failure:
            raise self.failure
        return SimpleNamespace(
            siblings=[SimpleNamespace(rfilename=path.name) for path in self.repo.iterdir()]
        )

    def hf_hub_download(self, repo, filename, **_):
        if self.interrupt and filename.endswith(".safetensors"):
            raise self.interrupt
        return shutil.copy(self.repo / filename, self.snapshot)

    def snapshot_download(self, repo, local_files_only, **_):
        return self.snapshot

    def downloaded(self):
        return {path.name for path in self.snapshot.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: fake)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake.snapshot_download)
    return fake


@pytest.mark.parametrize(
    ("names", "wanted", "expected"),
    [
        (BONSAI, None, [BONSAI[3]]),
        (BONSAI[:3], None, [BONSAI[1]]),
        (BONSAI, "q2_0", [BONSAI[1]]),
        (BONSAI, BONSAI[0], [BONSAI[0]]),
        (["Bonsai-8B.gguf", "Bonsai-8B-Q1_0.gguf"], None, ["Bonsai-8B-Q1_0.gguf"]),
        (["m.Q5_K_M.gguf", "m.Q8_0.gguf", "m.f16.gguf"], None, ["m.Q8_0.gguf"]),
        (
            ["ggml-model-i2_s.gguf", "ggml-model-tl2.gguf", "model.safetensors"],
            None,
            ["ggml-model-i2_s.gguf"],
        ),
        (["m-Q4_0.gguf", "model.safetensors"], None, ["model.safetensors"]),
        (["m-F16.gguf", *SPLIT], None, SPLIT),
    ],
)
def test_the_best_file(names, wanted, expected):
    assert choose(names, wanted) == expected


@pytest.mark.parametrize(
    ("names", "wanted", "word"),
    [
        (["pytorch_model.bin"], None, "pickles"),
        (["m-Q5_K_M.gguf"], None, "Q5_K_M"),
        (["m-1B-Q2_0.gguf", "m-3B-Q2_0.gguf"], None, "equally"),
        (BONSAI, "q9", "q9"),
    ],
)
def test_no_best_file(names, wanted, word):
    with pytest.raises(Problem, match=word):
        choose(names, wanted)


def test_folders(llama, qwen, tmp_path):
    assert_refused(tmp_path, "no GGUF")
    write_gguf(qwen, tmp_path / "a-Q2_0.gguf", "Q2_0")
    write_gguf(qwen, tmp_path / "a-F16.gguf", "F16")
    assert open_checkpoint(tmp_path).path.name == "a-Q2_0.gguf"
    write_gguf(llama, tmp_path / "b-F16.gguf", "F16")
    assert_refused(tmp_path, "several models", "b-F16.gguf")
    assert_holds(write_safetensors(llama, tmp_path), llama)
    (tmp_path / "config.json").unlink()
    assert_refused(tmp_path, "config.json")


def test_paths(qwen, tmp_path, monkeypatch, hub):
    write_gguf(qwen, tmp_path / "bonsai-8b", "Q2_0")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert_holds("~/bonsai-8b", qwen)
    monkeypatch.chdir(tmp_path)
    checkpoint = open_checkpoint("bonsai-8b")
    monkeypatch.chdir(hub.repo)
    assert checkpoint.tensors["output_norm.weight"].read().shape == (256,)
    for source in ("", "a\0b", "x" * 9999, "bonsai-9b", "./a/b", "models/m.gguf", "C:\\m", tmp_path / "a"):
        assert_refused(source, "no file or folder")
    with pytest.raises(DTypeError):
        open_checkpoint(None)
    assert not hub.asked


def test_only_the_best_file_comes_and_then_no_network_is_needed(qwen, hub):
    for name, kind in zip(BONSAI[:4], ("F16", "Q2_0_g128", "Q2_0", "PQ2_0"), strict=True):
        write_gguf(qwen, hub.repo / name, kind)
    assert_holds("ternary-bonsai-8b", qwen)
    assert hub.downloaded() == {BONSAI[3]}
    assert open_checkpoint("ternary-bonsai-8b:f16").path.name == BONSAI[0]
    assert open_checkpoint("prism-ml/Ternary-Bonsai-8B-gguf").path.name == BONSAI[3]
    assert hub.asked == ["prism-ml/Ternary-Bonsai-8B-gguf"] * 2
    hub.failure = ConnectionError()
    assert open_checkpoint("ternary-bonsai-8b@main").path.name == BONSAI[3]
    assert len(hub.asked) == 3


def test_shards_come_with_their_companions_after_an_interruption(llama, hub):
    write_safetensors(llama, hub.repo, shard_size="2MB")
    (hub.repo / "tokenizer.json").write_text("{}")
    wanted = {path.name for path in hub.repo.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (hub.repo / name).touch()
    hub.interrupt = OSError(errno.ENOSPC, "No space left on device")
    assert_refused("org/repo", "No space", "HF_HOME")
    hub.interrupt = ConnectionError("reset\nby peer")
    assert_refused("org/repo", "download failed", "reset by peer")
    assert "tokenizer.json" in hub.downloaded()
    hub.interrupt = False
    assert assert_holds("org/repo", llama).folder == hub.snapshot
    assert hub.downloaded() == wanted
    (hub.snapshot / "tokenizer.json").unlink()
    assert_holds("org/repo", llama)
    assert hub.downloaded() == wanted


def test_an_unknown_model_is_refused_before_its_weights_come(llama, hub):
    write_safetensors(llama, hub.repo, model_type="gpt2")
    assert_refused("org/repo", "gpt2")
    assert hub.downloaded() == {"config.json"}


def test_the_prequantized_revision_holds_master_weights(llama, hub):
    write_safetensors(llama, hub.repo)
    assert "master" in read_all("falcon-e-1b@prequantized")[0].tensors["blk.0.ffn_up.weight"].format


def test_without_the_hub(llama, hub):
    hub.failure = ConnectionError("no route")
    assert_refused("org/repo", "org/repo", "no route")
    hub.failure.response = SimpleNamespace(status_code=404)
    assert_refused("org/repo", "Check the name")
    write_safetensors(llama, hub.snapshot)  # as another program would have left it
    assert_holds("org/repo", llama)
