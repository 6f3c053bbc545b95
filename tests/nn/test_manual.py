import pytest

import tritwise as tw
from tests.support.docs import ROOT, run_examples


def test_the_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    assert run_examples(ROOT / "docs/training.md", {}) == 2
    assert tw.load("tiny.gguf", "reference").config.rule == "int8_per_token"
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
