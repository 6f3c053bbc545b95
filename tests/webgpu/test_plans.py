"""What the conformance suite's small models do not reach."""

from dataclasses import replace

import numpy as np
import pytest

from tritwise.backends import get_backend
from tritwise.backends.reference.sampling import log_probability, sample
from tritwise.conformance.case import require_close
from tritwise.models.decoder import record
from tritwise.models.synthetic import TINY, random_checkpoint
from tritwise.plan import Embed, Linear, Plan, Prepare, Sample, Select, Weight
from tritwise.step import PREVIOUS, Sampling, Segment, Step

VOCABULARY = 20011


def dense(matrix):
    return Weight(matrix.shape, lambda: matrix.astype(np.float32))


def with_logits(logits):
    """A program whose logits are `logits` for every token."""
    plan = Plan(64)
    x = plan.add(Select(plan.add(Embed(dense(np.ones((len(logits), 1)))))))
    plan.add(Sample(plan.add(Linear(plan.add(Prepare(x, None, "float")), dense(logits[:, None])))))
    return get_backend("webgpu").compile(plan)


@pytest.mark.parametrize("spread", [0.01, 2, 30])
@pytest.mark.parametrize("ties", [False, True])
def test_sampling_from_many_blocks(spread, ties):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(VOCABULARY)
    logits = (spread * (logits.round(1) if ties else logits)).astype(np.float32)
    few = np.zeros(-(-VOCABULARY // 32), np.uint32)
    few[[3, 600]] = 0x80000001
    settings = [
        Sampling(),
        Sampling(1.0),
        Sampling(0.5, top_k=20, top_p=0.85),
        Sampling(3.0, top_k=1),
        Sampling(1.0, top_k=5000, top_p=0.3),
        Sampling(0.6, top_p=0.9),
        Sampling(1.0, top_p=1e-6),
        Sampling(1e-20, top_p=0.9),
        Sampling(2.0, min_p=0.3),
        Sampling(5.0, top_k=10, allowed=few),
    ]
    draws = [replace(each, key=int(rng.integers(1 << 32))) for each in settings * 3]
    segments = [Segment(slot, 0, [0], [slot], 1, draw) for slot, draw in enumerate(draws)]
    result = with_logits(logits).submit(Step(segments, logprobs=True))()
    assert result.tokens == [sample(logits, draw, 0) for draw in draws]
    np.testing.assert_allclose(
        result.logprobs, [log_probability(logits, t) for t in result.tokens], atol=1e-4
    )


@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf])
def test_broken_logits_draw_no_token(poison):
    logits = np.zeros(VOCABULARY, np.float32)
    logits[-1] = poison
    program = with_logits(logits)
    for token, draw in (0, Sampling()), (PREVIOUS, Sampling(1.0, top_k=5, top_p=0.5)):
        assert program.submit(Step([Segment(0, 0, [token], [0], 1, draw)]))().tokens == [-1]


def test_a_page_full_of_nan_can_be_reused():
    plan = record(random_checkpoint(replace(TINY, layers=1)))
    program, reference = (get_backend(name).compile(plan) for name in ("webgpu", "reference"))
    program.reserve(1)
    for layer in program.layers.values():
        buffer = layer.memory.banks[0].buffer
        program.gpu.write(buffer, np.full(buffer.size // 2, np.nan, np.float16))
    for segment in Segment(0, 0, [5, 6], [0]), Segment(0, 2, [7], [0]):
        step = Step([segment], logits=True)
        require_close(program.submit(step)().logits, reference.submit(step)().logits, 5e-2)


def test_a_prepared_value_outlives_the_update_of_its_source():
    """Parallel branches, as in GPT-J: both read x as it was."""
    table, first, second = map(dense, np.random.default_rng(0).standard_normal((3, 8, 8)))
    plan = Plan(64)
    x = plan.add(Select(plan.add(Embed(table))))
    prepared = plan.add(Prepare(x, None, "float"))
    both = plan.add(Linear(prepared, second, residual=plan.add(Linear(prepared, first, residual=x))))
    plan.add(Sample(plan.add(Linear(plan.add(Prepare(both, None, "float")), table, residual=both))))
    step = Step([Segment(0, 0, [3], [0])], logits=True)
    actual, expected = (get_backend(name).compile(plan).submit(step)() for name in ("webgpu", "reference"))
    require_close(actual.logits, expected.logits)
