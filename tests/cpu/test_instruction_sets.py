"""The conformance suite on the instruction sets that are not this machine's default.

Each runs the cases that reach its own code; with TRITWISE_TEST_FULL=1, all of them.
`emulate_arm.sh` makes a folder for TRITWISE_TEST_ARM to name,
with which the two NEON paths run under QEMU.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tritwise
from tritwise.backends.cpu.simd.isa import AVAILABLE, ISA

FULL = bool(os.environ.get("TRITWISE_TEST_FULL"))
pytestmark = pytest.mark.timeout(7200 if FULL else 900)

RUN_CASES = """
import re, sys
from tritwise.backends.cpu.simd.isa import ISA
from tritwise.conformance import CASES
chosen = [case for case in CASES if re.search(sys.argv[1], str(case))]
for case in chosen:
    print(case, file=sys.stderr, flush=True)
    case.run("cpu")
print(ISA.name, len(chosen))
"""
# Every way of emitting a dot product, at its extremes. Each kernel takes the emulator 20 s to compile.
DOTS = "(ternary|code3|binary|q8_0)-extremes-int8-1$"
# The longest and the narrowest products; then the look-ups, and the kernels in floats.
EDGES = "ternary_row-largest_k-int8_per_token|ternary-int8-1x7"
OTHERS = "(ternary|code3)-int8-67|views-float16-float|rows_alone-bfloat16-1000|norm-True-.3x7|ternary-one_seq"


def conforms(name, python, environment, pattern, cases=6):
    command = [*python, "-c", RUN_CASES, "." if FULL else pattern]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    used, count = done.stdout.split()
    assert used == name and int(count) >= cases


@pytest.mark.parametrize("name", [name for name in AVAILABLE if name != ISA.name])
def test_lower_instruction_set(name):
    environment = {"TRITWISE_ISA": name}
    if name == "generic" and platform.machine() == "x86_64":  # as on a processor with nothing beyond SSE2
        environment |= {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    conforms(name, [sys.executable], environment, f"{DOTS}|{EDGES}|{OTHERS}")


@pytest.mark.skipif("TRITWISE_TEST_ARM" not in os.environ, reason="TRITWISE_TEST_ARM is not set")
@pytest.mark.parametrize(
    ("name", "cpu", "features"),
    [("neon-sdot", "neoverse-n1", "+neon,+dotprod"), ("neon", "cortex-a72", "+neon")],
)
@pytest.mark.parametrize(("pattern", "cases"), [(DOTS, 4), (EDGES, 2)], ids=["dots", "edges"])
def test_arm_under_emulation(name, cpu, features, pattern, cases):
    if FULL and pattern is EDGES:
        pytest.skip("the other run has every case")
    root = Path(os.environ["TRITWISE_TEST_ARM"])
    environment = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    environment["PYTHONPATH"] = os.pathsep.join([str(root / "site"), str(Path(tritwise.__file__).parents[1])])
    python = ["qemu-aarch64", "-cpu", cpu, "-L", root, root / "python/bin/python"]
    conforms(name, python, environment, pattern, cases)


def test_an_instruction_set_that_is_absent_is_refused():
    command = [sys.executable, "-m", "tritwise.cli", "check", "--device", "cpu"]
    done = subprocess.run(command, env=os.environ | {"TRITWISE_ISA": "mmx"}, capture_output=True, text=True)
    assert done.returncode == 1 and "TRITWISE_ISA is 'mmx'" in done.stderr


def test_float16_by_bits_matches_numpy_for_every_value():
    import numba

    from tritwise.backends.cpu.simd.floats import _extend_half_by_bits, _round_half_by_bits
    from tritwise.backends.cpu.simd.vector import load, store

    @numba.njit
    def convert(halves, wide, floats, narrow, count):
        for i in range(0, count, 16):
            store(wide + 4 * i, _extend_half_by_bits(load(numba.uint16, halves + 2 * i, 16)))
            store(narrow + 2 * i, _round_half_by_bits(load(numba.float32, floats + 4 * i, 16)))

    halves = np.tile(np.arange(1 << 16, dtype=np.uint16).view(np.float16), 4)
    nudges = np.repeat(np.array([0, 0x0FFF, 0x1000, 0x1001], np.uint32), 1 << 16)  # around each tie
    floats = (halves.astype(np.float32).view(np.uint32) + nudges).view(np.float32)
    wide, narrow = np.empty_like(floats), np.empty_like(halves)
    convert(*(array.ctypes.data for array in (halves, wide, floats, narrow)), len(halves))
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(wide, halves.astype(np.float32))
        np.testing.assert_array_equal(narrow, floats.astype(np.float16))
