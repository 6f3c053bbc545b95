"""What only a real GPU can show: streams, graphs, overlapping launches, memory and full-size shapes."""

from dataclasses import replace

import numpy as np
import pytest

import tritwise as tw
from benchmarks.model_files import model_file
from tests.support.docs import ROOT, run_examples
from tritwise.backends import cuda, get_backend
from tritwise.backends.reference import kernels
from tritwise.backends.reference.sampling import sample
from tritwise.conformance.case import activations, require_close
from tritwise.conformance.packed import random_matrix, require_product
from tritwise.errors import DeviceError
from tritwise.models.decoder import record
from tritwise.models.synthetic import SHAPES, TINY, random_checkpoint
from tritwise.runtime import Model
from tritwise.runtime.options import Options
from tritwise.runtime.request import Request
from tritwise.step import Sampling, Segment, Step

if not cuda.hardware():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

import torch

from tritwise.backends.cuda.operands import Source, Target
from tritwise.backends.cuda.packed import packed_product
from tritwise.backends.cuda.rotation import Signs


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("m", [1, 16])
def test_a_chain_in_a_graph_on_the_callers_stream_matches_calls_that_wait(rng, m):
    """Each kernel starts before the last has ended, and reads what that one writes."""
    w = tw.PackedMatrix(random_matrix(rng, "ternary", 2048, 2048), "cuda")
    dense = torch.randn(2048, 2048, device="cuda").bfloat16()

    def chain(x, after_each=lambda: None):
        for call in [
            lambda x: tw.linear(x, w, activations="int8"),
            lambda x: tw.linear(x, dense),
            tw.rms_norm,
        ] * 20:
            x = call(x)
            after_each()
        return x

    x, graph = torch.randn(m, 2048, device="cuda"), torch.cuda.CUDAGraph()
    chain(x)
    with torch.cuda.graph(graph):
        y = chain(x)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert y.isfinite().all() and torch.equal(y, chain(x, torch.cuda.synchronize))


@pytest.mark.parametrize("m", [1, 16, 32, 64, 300, 512])
@pytest.mark.parametrize(
    ("coding", "rule"), [("binary", "int8"), ("ternary", "float"), ("ternary_row", "int8_per_token")]
)
@pytest.mark.parametrize(("n", "k"), [(13823, 2560), (2560, 6912)])
def test_the_tiles_of_real_layers(rng, coding, rule, m, n, k):
    x, w = activations(rng, m, k), random_matrix(rng, coding, n, k)
    rows, packed = tw.to_device(x, "cuda"), tw.PackedMatrix(w, "cuda")
    y = tw.linear(rows, packed, activations=rule)
    some = np.r_[0:n:37, n - 1]
    require_product(y.cpu().numpy()[:, some], x, w[some], rule)
    for _ in range(20):  # a race spoils few sums, and not in every run
        assert torch.equal(y, tw.linear(rows, packed, activations=rule))


@pytest.mark.parametrize("m", [1, 2, 40])
@pytest.mark.parametrize(("block", "k"), [(32, 96), (512, 6144), (1024, 17408), (4096, 12288)])
def test_a_row_is_rotated_as_it_is_rounded(rng, m, block, k):
    x, w, gain = activations(rng, m, k), random_matrix(rng, "ternary_row", 300, k), rng.random(k, np.float32)
    flips, backend = rng.choice(np.float32([-1, 1]), k), get_backend("cuda")
    rows, gains, signs = map(backend.upload, (x, gain, flips))
    y, source = torch.empty(m, 300, device="cuda"), Source.of(rows, gains, 1e-6)
    packed_product(backend.gpu, source, backend.pack(w), "int8", Target.of(y), "store", Signs(signs, block))
    rotated = kernels.hadamard(kernels.norm(x, gain, None, 1e-6, False) * flips, block)
    require_product(y, rotated.astype(np.float32), w, "int8")


@pytest.mark.parametrize("m", [1, 37, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dense_products_keep_their_accuracy_when_pytorch_may_use_tf32(monkeypatch, m, dtype):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    x, w = torch.randn(m, 7000, device="cuda"), torch.randn(7000, 1001, device="cuda").to(dtype).T
    expected = (x.double() @ w.double().T).cpu().numpy()
    for weights in w, w.contiguous(), w[:200]:
        require_close(tw.linear(x, weights), expected[:, : len(weights)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_what_cublas_multiplies_is_summed_in_float32_even_under_autocast(dtype):
    x, w, bias = (torch.randn(shape, device="cuda").to(dtype) for shape in [(9, 30000), (30000, 40), (40,)])
    exact = x.double() @ w.double() + bias
    with torch.autocast("cuda", torch.bfloat16):
        y = tw.linear(x, w.T, bias)
    assert y.dtype is dtype
    assert (y - exact).norm() <= 1.05 * (exact.to(dtype) - exact).norm() + 2e-6 * exact.norm()


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2560, 2560), (12288, 2048)])
def test_a_dense_row_gets_the_same_bits_in_company(n, k):
    w, x = torch.randn(n, k, device="cuda").bfloat16(), torch.randn(4, k, device="cuda")
    alone = torch.cat([tw.linear(row[None], w) for row in x])
    assert all(torch.equal(tw.linear(x[:m], w), alone[:m]) for m in (2, 3, 4))


@pytest.mark.parametrize("shape", ["bonsai-1.7b", "bitnet-2b4t", "bonsai2-2b"])
def test_a_model_of_real_size_gives_the_same_bits_every_time(rng, shape):
    """The first run of a step's shape launches kernels, and later ones replay a graph."""
    model = Model(SHAPES[shape](), "cuda")
    vocabulary = model.config.vocabulary
    prompt, options = rng.integers(vocabulary, size=256).tolist(), Options(temperature=0.5, top_k=20, seed=0)

    def run():
        model.engine.forget()
        request = Request(prompt, 128, options, vocabulary, logits=True)
        return np.stack([token.logits for token in model.engine.tokens(request)])

    first = run()
    for _ in range(8):
        assert np.flatnonzero((run() != first).any(1)).tolist() == []


def test_a_product_allocates_nothing_the_size_of_its_weights(rng):
    w, x = (
        tw.PackedMatrix(random_matrix(rng, "ternary", 16384, 2048), "cuda"),
        torch.randn(16, 2048, device="cuda"),
    )
    out = tw.linear(x, w, activations="int8")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tw.linear(x, w, activations="int8", out=out)
    assert torch.cuda.max_memory_allocated() - before < w.nbytes / 2


def test_rows_beyond_two_billion_elements():
    x = torch.zeros(2**21 + 8, 1024, dtype=torch.bfloat16, device="cuda")
    last = x[-8:].normal_().float().cpu().numpy()
    require_close(tw.layer_norm(x, out=x)[-8:], kernels.norm(last, None, None, 1e-5, True))
    row = torch.randn(1024, device="cuda")
    require_close(tw.linear(row, x)[-8:], (x[-8:].double() @ row.double()).cpu().numpy())


def test_a_long_context_decodes_as_a_prompt_does(rng):
    """Decoding splits the context between programs, and a prompt does not."""
    config = replace(TINY, family="qwen3", head_dim=128, rope_dims=128, context=8192)
    program = get_backend("cuda").compile(record(random_checkpoint(config, "ternary"), "float"))
    tokens, pages = rng.integers(config.vocabulary, size=5120).tolist(), rng.permutation(80).tolist()
    program.reserve(80)
    for start in range(0, len(tokens), 512):
        whole = program.submit(Step([Segment(0, start, tokens[start : start + 512], pages)], True))().logits
        alone = program.submit(Step([Segment(0, start + 511, [tokens[start + 511]], pages)], True))().logits
        require_close(alone, whole, 3e-3)


def test_sampling_a_real_vocabulary(rng):
    program = get_backend("cuda").compile(
        record(random_checkpoint(replace(TINY, vocabulary=151669), "ternary"))
    )
    program.reserve(64)
    settings = [Sampling(), Sampling(0.6, top_p=0.9), Sampling(0.5, 20, 0.85), Sampling(1.0, top_p=0.05)]
    settings += [
        Sampling(1.0, 5000, 0.9),
        Sampling(1.0, min_p=0.1),
        Sampling(3.0, 100),
        Sampling(1e-6, 200000),
    ]
    draws = [replace(each, key=int(rng.integers(1 << 32))) for each in settings * 8]
    result = program.submit(Step([Segment(i, 0, [i], [i], 1, draw) for i, draw in enumerate(draws)], True))()
    assert result.tokens == list(map(sample, result.logits, draws, range(64)))


def test_a_cache_that_cannot_grow_is_kept():
    program = get_backend("cuda").compile(record(random_checkpoint(TINY, "ternary")))
    program.reserve(1)
    program.submit(Step([Segment(0, 0, [5], [0])]))()
    step = Step([Segment(0, 1, [6], [0])], True)
    before = program.submit(step)().logits
    with pytest.raises(DeviceError, match="too little free memory"):
        program.reserve(1 << 30)
    assert np.array_equal(program.submit(step)().logits, before)


def test_the_manuals_example_runs(tmp_path):
    tiny = str(model_file(tmp_path, "tiny", "q1_0"))
    assert run_examples(ROOT / "docs/cuda.md", {'"bonsai-1.7b"': repr(tiny)})
