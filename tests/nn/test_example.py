"""A short run of the example, on two ranks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tritwise as tw
from examples import train_tiny_lm

LINE = "The café opens at seven, and the baker brings warm bread before the bells ring.\n"


def test_two_ranks_learn_a_text_and_export_it(tmp_path):
    text, out = tmp_path / "mon récit.txt", tmp_path / "out"
    text.write_text(LINE * 100, "utf-8-sig", newline="\r\n")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "tests.nn.two_ranks"]
    options = ["--steps=60", "--batch=4", "--context=32", "--width=64", "--layers=1", "--device=cpu"]
    command = [*launcher, text, "--out", out, *options]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | loopback, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("agrees") == 2, done.stdout + done.stderr
    assert float(re.search(r"by a relative (\S+)\.", done.stdout)[1]) < 5e-3
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    model = tw.load(out / "model.gguf", "cpu")
    assert ("The café opens" + model.generate("The café opens", max_tokens=20, temperature=0)).startswith(
        LINE
    )


@pytest.mark.parametrize(
    ("content", "earlier", "message"),
    [
        (b"\xff\xfeT\x00", False, "not UTF-8"),
        (b"short", False, "training needs"),
        (b"short", True, "--overwrite"),
    ],
)
def test_mistakes_are_named_before_training(tmp_path, monkeypatch, capsys, content, earlier, message):
    (tmp_path / "text").write_bytes(content)
    if earlier:
        (tmp_path / "model.gguf").touch()
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "text"), "--out", str(tmp_path)])
    with pytest.raises(SystemExit) as exited:
        train_tiny_lm.main()
    assert message in f"{exited.value} {capsys.readouterr().err}"
