"""The tests that CI leaves out to save time."""

import re

PATTERNS = [
    # A software GPU takes seconds to compile each shader. CI keeps a case of each kind of kernel and layer.
    r"webgpu-model-(?!ternary-|look_ahead|scoring|hybrid-one|hybrid_float-snapshots)",
    r"webgpu-packed-(?!ternary-|binary-|q4_k-)",
    r"webgpu-matmul-.*(1024|1030)",
    r"(test_real_layer|runtime/test_devices|test_snapshots)\.py::.*\[webgpu",
    r"with_no_optional_feature\[model|states_outgrow_one_binding",
    # Emulators, and a third card to compile for.
    r"under_emulation.*(cortex|edges)",
    r"test_interpreted\.py::test_a_model",
    r"test_compile\.py::test_plan\[sm_89",
    # Long runs of a real model.
    r"cuda/test_rounding\.py",
    r"test_ray\.py::test_(serve_speaks|killing)",
]


def is_slow(test_id):
    return any(re.search(pattern, test_id) for pattern in PATTERNS)
