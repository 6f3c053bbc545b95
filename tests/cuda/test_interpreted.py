"""Conformance cases in Triton's interpreter, so that a machine with no GPU still checks the logic."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

PATTERNS = [
    "packed-*-round_trip",
    "packed-*-1x7x1000",
    "packed-*-7x33x300",
    "packed-q4_k-*-67x*",
    "packed-binary16-*-67x*",
    "packed-ties-*",
    "dense-linear-bfloat16-9-*",
    "dense-linear_non_finite-*",
    "matmul-*67x45x131*-ttn-True",
    "norm-norm_far_mean-*",
]


def interpret(*patterns):
    command = [sys.executable, "-m", "tests.cuda.interpreter", *patterns]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_kernels_pass_in_the_interpreter():
    interpret(*PATTERNS)


def test_a_model_passes_in_the_interpreter():
    interpret("model-look_ahead")
