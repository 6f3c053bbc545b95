"""Optional features off, WebGPU's default limits, and limits so low that everything must be split."""

import re
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tritwise as tw
from tritwise.backends import get_backend
from tritwise.backends.reference import kernels
from tritwise.conformance import CASES
from tritwise.conformance.case import require_close
from tritwise.conformance.packed import random_matrix, require_product
from tritwise.models.decoder import record
from tritwise.models.synthetic import TINY, TINY_HYBRID, random_checkpoint
from tritwise.ops import RULES
from tritwise.plan import Embed, Linear, Norm, Plan, Prepare, Rotation, Sample, Select, Weight
from tritwise.step import EMPTY, Sampling, Segment, Step

BY_NAME = {str(case): case for case in CASES}
# Between them, these use every reduction, which is all that subgroups change.
WITHOUT_SUBGROUPS = [
    "norm-norm-True-(300x1024)-float32-1",
    "norm-norm_far_mean-50000",
    "packed-ternary-int8_per_token-1x531x2048",
    "model-bitnet-sampling",
    "model-long",
]
LOW = {"max-storage-buffer-binding-size": 8192, "max-compute-workgroups-per-dimension": 20}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("name", WITHOUT_SUBGROUPS)
def test_conformance_with_no_optional_feature(name):
    assert not get_backend("webgpu:portable").gpu.subgroups
    BY_NAME[name].run("webgpu:portable")


@pytest.mark.parametrize(("rule", "m"), [("int8", 1), ("float", 3), ("int8_per_token", 70)])
def test_packed_weights_in_shards(open_device, rule, m):
    device = open_device(LOW)
    host, x, bias = random_matrix(np.random.default_rng(0), "ternary", 701, 128), normal(m, 128), normal(701)
    w = tw.PackedMatrix(host, device)
    assert len(w.packed.shards) == 3
    np.testing.assert_array_equal(w.dequantize(), host.dequantize())
    out = tw.to_device(np.zeros((701, m), np.float32), device).T
    tw.linear(tw.to_device(x, device), w, tw.to_device(bias, device), rule, out)
    require_product(out, x, host, rule, bias)


@pytest.mark.parametrize(("m", "n"), [(3, 2300), (70, 20), (130, 1100)])
def test_a_real_gpu_picks_its_kernel_by_shape_and_strides(open_device, m, n):
    device, x, w = open_device(card=True), normal(m, 200), normal(200, n)
    rows, packed = tw.to_device(x, device), tw.quantize(w.T)
    require_close(tw.matmul(rows, tw.to_device(w, device)), kernels.linear(x, w.T))
    require_product(tw.linear(rows, packed.to(device), activations="int8"), x, packed.coded(), "int8")


def test_dense_products_in_pieces(open_device):
    device = open_device(LOW)
    x, w, bias = normal(4, 2, 96), normal(2, 128, 96, dtype=bfloat16), normal(128)
    y = tw.linear(*(tw.to_device(each, device) for each in (x, w, bias)))
    require_close(y, kernels.linear(x, w, bias))
    a, b, c = normal(48, 96), normal(96, 64), normal(48, 64)
    out = tw.matmul(tw.to_device(a, device), tw.to_device(b, device), tw.to_device(c, device), True)
    require_close(out, kernels.linear(a, b.T, c))


def test_norm_in_pieces(open_device):
    device, x = open_device(LOW), normal(40, 200)
    for host, array in (x, tw.to_device(x, device)), (x.T, tw.to_device(x, device).T):
        require_close(tw.layer_norm(array, out=array), kernels.norm(host, None, None, 1e-5, True))
    with pytest.raises(tw.DeviceError, match="A row of 3,000 elements"):
        tw.layer_norm(tw.to_device(normal(2, 3000), device))


def test_a_cache_outgrows_one_binding(open_device):
    plan = record(random_checkpoint(replace(TINY, layers=1, ffn_width=256, vocabulary=64)))
    program = get_backend(open_device({"max-storage-buffer-binding-size": 1 << 20})).compile(plan)
    reference = get_backend("reference").compile(plan)
    for pages, segment in (1, Segment(0, 0, [5, 6], [0])), (64, Segment(0, 2, [7], [0])):
        program.reserve(pages)
        step = Step([segment], logits=True)
        require_close(program.submit(step)().logits, reference.submit(step)().logits, 5e-2)
    assert [len(layer.memory.banks) for layer in program.layers.values()] == [2]


def test_recurrent_states_outgrow_one_binding(open_device):
    plan = record(random_checkpoint(replace(TINY_HYBRID, layers=1, vocabulary=64), block=128))
    program = get_backend(open_device({"max-storage-buffer-binding-size": 4 << 20})).compile(plan)
    reference = get_backend("reference").compile(plan)
    for position, (before, after) in enumerate([(EMPTY, 0), (0, 29), (29, 29)]):
        program.reserve_states(after + 1)
        step = Step([Segment(0, position, [7], [0], state_in=before, state_out=after)], logits=True)
        require_close(program.submit(step)().logits, reference.submit(step)().logits, 5e-2)
    assert [len(layer.memory.banks) for layer in program.recurrent.values()] == [4]


@pytest.mark.parametrize("block", [64, 4096])
@pytest.mark.parametrize("rule", ["int8", "int8_per_token"])
def test_rotations_too_wide_for_workgroup_memory(block, rule):
    rng, width = np.random.default_rng(0), 4096 + block
    table, head = normal(4, width), random_matrix(rng, "binary", 8, width)
    rotation, plan = Rotation(rng.choice(np.float32([-1, 1]), width), block), Plan(64)
    x = plan.add(Select(plan.add(Embed(Weight(table.shape, lambda: table)))))
    prepared = plan.add(Prepare(x, Norm(normal(width, dtype=np.float32), 1e-5), rule, rotation))
    plan.add(Sample(plan.add(Linear(prepared, Weight(head.shape, lambda: head)))))
    step = Step([Segment(0, 0, [3], [0])], logits=True)
    actual, expected = (
        get_backend(name).compile(plan).submit(step)() for name in ("webgpu:portable", "reference")
    )
    require_close(actual.logits, expected.logits, 2e-2)


def test_a_657_mb_head_fits_the_default_limits():
    vocabulary, width, period = 128256, 2560, 1009
    rows = normal(period, width, dtype=np.float16)
    table, plan = Weight((vocabulary, width), lambda: np.resize(rows, (vocabulary, width))), Plan(64)
    x = plan.add(Select(plan.add(Embed(table))))
    plan.add(Sample(plan.add(Linear(plan.add(Prepare(x, None, "float")), table))))
    token = vocabulary - 1
    step = Step([Segment(0, 0, [token], [0], 1, Sampling())], logits=True)
    result = get_backend("webgpu:portable").compile(plan).submit(step)()
    require_close(result.logits[0], np.resize(kernels.linear(rows[token % period], rows), vocabulary))
    assert result.tokens == [token % period]


@pytest.mark.parametrize("coding", ["ternary", "binary", "ternary64", "ternary_row"])
def test_weights_take_no_more_than_their_size(coding):
    host = random_matrix(np.random.default_rng(0), coding, 1001, 2560)
    assert tw.PackedMatrix(host, "webgpu").packed.nbytes <= 1.01 * (host.codes.nbytes + host.scales.nbytes)


def workgroup_bytes(source):
    """wgpu does not check this limit, so add up the declarations that the shader uses."""

    def value(text):
        text = re.sub(r"[A-Z_]+", lambda m: str(value(re.search(f"const {m[0]} = (.*?);", source)[1])), text)
        return eval(text.replace("u", "").replace("/", "//"))

    total = 0
    for name, kind in re.findall(r"var<workgroup> (\w+): (.*?);", source):
        array = re.fullmatch(r"array<(.*?), (.*)>", kind)
        element, count = (array[1], value(array[2])) if array else (kind, 1)
        if len(re.findall(rf"\b{name}\b", source)) > 1:
            total += 4 * count * (int(element[3]) if element.startswith("vec") else 1)
    return total


def test_every_tile_of_a_real_gpu_fits_the_default_limits(open_device, monkeypatch):
    from tritwise.backends.webgpu import attention, gpu, linear, prepare, program, shaders

    backend, seen = get_backend(open_device(gpu.DEFAULT_LIMITS, subgroups=False, card=True)), {}

    def dispatch(self, template, groups, reads, writes, params, **constants):
        bound = tuple(name for name, each in {**reads, **writes}.items() if each is not None)
        source = self.source(template, bindings=bound, written=(), views=(), fields=(), **constants)
        seen[template] = max(seen.get(template, 0), workgroup_bytes(source))
        assert constants["threads"] <= 256 and len(bound) <= 8

    monkeypatch.setattr(shaders.Shaders, "dispatch", dispatch)
    for coding in "ternary", "binary16", "q4_k", "q6_k":
        for k in 2048, 6528, 12288:
            w = backend.pack(random_matrix(np.random.default_rng(0), coding, 4, k))
            w.shards[0] = w.shards[0]._replace(rows=range(8192))
            gain = backend.empty((k,), "f4")
            for m, rule, block in [
                *((m, rule, None) for m in (1, 512) for rule in RULES),
                *((m, "int8", block) for m in (1, 512) for block in (128, 2048, 4096) if k % block == 0),
            ]:
                fusion = linear.Fusion(prepare.Transform(gain, 1e-5, block))
                x, y = backend.empty((m, k), "f4"), backend.empty((m, 8192), "f4")
                list(linear.packed_linear(backend.shaders, x, w, None, rule, y, fusion))
    for head_dim in 64, 128, 256:
        config = replace(TINY_HYBRID, heads=8, kv_heads=1, head_dim=head_dim, vocabulary=250_000, width=64)
        compiled = backend.compile(record(random_checkpoint(config)))
        compiled.reserve(1)
        compiled.reserve_states(1)
        for rows, splits in (1, 1), (1, 8), (4, 1), (512, 1):
            compiled.dispatches(program.Size(rows, 1, attention.Schedule(rows > 4, splits), 1))
    assert {
        "packed_gemv",
        "int8_gemm",
        "float_gemm",
        "attention",
        "merge",
        "delta",
        "rotate",
        "sample",
    } <= seen.keys()
    assert 8 << 10 < max(seen.values()) <= 16 << 10, seen


@pytest.mark.parametrize("rule", ["int8", "float"])
def test_a_real_gpus_tiles(open_device, monkeypatch, rule):
    """As for a GPU of one core, so that small operands take the largest tiles."""
    monkeypatch.setattr("tritwise.backends.webgpu.tuning.CORES", 1)
    device, host = open_device(card=True), random_matrix(np.random.default_rng(0), "ternary", 250, 4200)
    for x in normal(1, 4200), normal(120, 4200):
        y = tw.linear(tw.to_device(x, device), tw.PackedMatrix(host, device), activations=rule)
        require_product(y, x, host, rule)
