"""The instruction sets that the kernels can be compiled for, and which one this process uses."""

import os
from dataclasses import dataclass
from typing import Literal

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

from tritwise.errors import DeviceError


@dataclass(frozen=True)
class Isa:
    name: str
    needs: str  # LLVM's names for the features
    lanes: int  # 32-bit lanes in a register
    registers: int
    dot: Literal["vpdpbusd", "sdot", "pmaddubsw", "portable"]


ISAS = (  # best first
    Isa("avx512-vnni", "avx512bw avx512vl avx512vnni", 16, 32, "vpdpbusd"),
    Isa("avx512", "avx512bw avx512vl", 16, 32, "pmaddubsw"),
    Isa("avx-vnni", "avx2 fma avxvnni", 8, 16, "vpdpbusd"),
    Isa("avx2", "avx2 fma", 8, 16, "pmaddubsw"),
    Isa("neon-sdot", "neon dotprod", 4, 32, "sdot"),
    Isa("neon", "neon", 4, 32, "portable"),
    Isa("generic", "", 4, 16, "portable"),
)
CPU_NAME: str = config.CPU_NAME or binding.get_host_cpu_name()


def _features() -> frozenset[str]:
    """What Numba will let LLVM use, which can be less than the processor has."""
    listed = config.CPU_FEATURES
    listed = get_host_cpu_features() if listed is None else listed
    found = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    if binding.get_process_triple().startswith(("aarch64", "arm64")):  # LLVM lists no features on macOS
        found |= {"neon", "dotprod"} if CPU_NAME.startswith("apple-m") else {"neon"}
    if {"avx512vnni", "avx512vl"} <= found:  # the same 256-bit instructions, encoded differently
        found.add("avxvnni")
    return frozenset(found)


FEATURES = _features()
AVAILABLE = {isa.name: isa for isa in ISAS if FEATURES.issuperset(isa.needs.split())}


def _choose() -> Isa:
    name = os.environ.get("TRITWISE_ISA") or next(iter(AVAILABLE))
    if name not in AVAILABLE:
        raise DeviceError(f"TRITWISE_ISA is {name!r}, but this processor can run {', '.join(AVAILABLE)}.")
    return AVAILABLE[name]


ISA = _choose()
LANES = ISA.lanes
HAS_HALF = ISA.name != "generic" and not FEATURES.isdisjoint({"f16c", "neon"})  # float16 conversions
HAS_GFNI = ISA.dot == "vpdpbusd" and "gfni" in FEATURES
HAS_FIVES = ISA.name == "avx512-vnni" and {"avx512vbmi", "gfni"} <= FEATURES  # see fives.py

# vdpbf16ps does two multiply-adds a lane at the rate of one. Only AMD's is known to be that fast.
HAS_PAIRS = ISA.name == "avx512-vnni" and "avx512bf16" in FEATURES and CPU_NAME.startswith("znver")
