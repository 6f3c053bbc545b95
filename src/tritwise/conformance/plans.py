"""Cases for compiled plans: small random models, stepped in every way that the runtime may step them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from unittest import SkipTest

import numpy as np

from tritwise.backends import get_backend
from tritwise.backends.base import Program
from tritwise.backends.reference.sampling import log_probability, sample
from tritwise.checkpoints.checkpoint import Recurrence, RopeScaling
from tritwise.conformance.case import Case, require, require_close
from tritwise.errors import DeviceError
from tritwise.models.decoder import record
from tritwise.models.synthetic import TINY, TINY_HYBRID, random_checkpoint
from tritwise.plan import Plan, Rule
from tritwise.step import EMPTY, MAX_OUTPUTS, MAX_ROWS, PREVIOUS, Sampling, Segment, Step, token_set

Rng = np.random.Generator

# Relative L2 error of a row of logits. The float16 cache sets the first, and int8 rounding the others:
# under the exact rule too, a last bit can tip a value to the next step.
LOGIT_ERROR: dict[Rule, float] = {"float": 3e-3, "int8": 5e-2, "int8_per_token": 5e-2}

_QWEN3 = replace(
    TINY, family="qwen3", head_dim=128, rope_dims=128, rope_scaling=RopeScaling("yarn", 4, 64, 1.14)
)
_BITNET = replace(TINY, family="bitnet", gate="relu2", rule="int8_per_token", kv_heads=1)
_RAGGED = replace(TINY, width=200, ffn_width=328, heads=3, kv_heads=3, head_dim=100, rope_dims=40)
_WIDE = replace(TINY, heads=7, kv_heads=1, head_dim=256, rope_dims=256)
MODELS = {
    "ternary": lambda: record(random_checkpoint(_QWEN3, "ternary")),
    "binary": lambda: record(random_checkpoint(_QWEN3, "binary", tied=False)),
    "bitnet": lambda: record(random_checkpoint(_BITNET, "ternary_tensor", head="f16")),
    "float": lambda: record(random_checkpoint(_QWEN3, "ternary"), "float"),
    "dense": lambda: record(random_checkpoint(_WIDE, "bf16"), "float"),
    "ordinary": lambda: record(random_checkpoint(TINY, "8bit", head="4bit")),
    "ragged": lambda: record(random_checkpoint(_RAGGED, "ternary_64", head="8bit")),
}

# Three value heads to a key head, in the other order; heads of 256; a last layer that has attention.
_TILED = replace(
    TINY_HYBRID,
    layers=2,
    heads=6,
    kv_heads=1,
    head_dim=256,
    rope_dims=64,
    recurrence=Recurrence(2, 2, 6, 32, False),
)
_ROTATED = replace(_QWEN3, layers=1, width=1024, ffn_width=3072, heads=8)
HYBRIDS = {
    "hybrid": lambda: record(random_checkpoint(TINY_HYBRID, block=128)),
    "hybrid_float": lambda: record(
        random_checkpoint(TINY_HYBRID, rates="bf16", tied=False, block=256), "float"
    ),
    "hybrid_tiled": lambda: record(random_checkpoint(_TILED, "binary", rates="binary"), "float"),
    "hybrid_dense": lambda: record(random_checkpoint(TINY_HYBRID, "bf16", block=32), "float"),
}
ROTATED = {
    "rotated_512": lambda: record(random_checkpoint(_ROTATED, "ternary_64", block=512), "float"),
    "rotated_1024": lambda: record(random_checkpoint(_ROTATED, head="f16", block=1024)),
}


class Skipped(SkipTest):
    """The device does not implement an op of this case, and refuses the plan."""


def _plan(model: str) -> Plan:
    return (MODELS | HYBRIDS | ROTATED)[model]()


def _compile(plan: Plan, device: str) -> Program:
    backend = get_backend(device)
    try:
        backend.require(plan)
    except DeviceError as error:
        raise Skipped(str(error)) from None
    return backend.compile(plan)


class _Pair:
    """A plan on a device and on the reference, given the same steps."""

    def __init__(self, plan: Plan, device: str, rng: Rng) -> None:
        self.programs = [_compile(plan, name) for name in (device, "reference")]
        self.bound, self.rng = LOGIT_ERROR[plan.logits.x.rule], rng

    def reserve(self, pages: int) -> None:
        for program in self.programs:
            program.reserve(pages)

    def reserve_states(self, states: int) -> None:
        for program in self.programs:
            program.reserve_states(states)

    def segment(
        self,
        slot: int,
        start: int,
        count: int,
        pages: list[int],
        outputs: int = 1,
        states: tuple[int, int] = (EMPTY, 0),
    ) -> Segment:
        tokens = self.rng.integers(TINY.vocabulary, size=count).tolist()
        return Segment(slot, start, tokens, pages, outputs, None, *states)

    def step(self, *segments: Segment) -> None:
        wanted = any(segment.outputs for segment in segments)
        actual, expected = (program.submit(Step(segments, wanted))().logits for program in self.programs)
        if wanted:
            assert actual is not None and expected is not None
            for got, want in zip(actual, expected, strict=True):
                require_close(got, want, self.bound)


def _one_sequence(model: str, device: str, rng: Rng) -> None:
    """A prompt in two chunks, then decoding across a page's end while the cache grows."""
    pair, pages = _Pair(_plan(model), device, rng), [1, 0, 4]
    pair.reserve(2)
    pair.step(pair.segment(0, 0, 70, pages[:2], outputs=0))
    pair.step(pair.segment(0, 70, 56, pages[:2], outputs=40))
    for position in range(126, 130):
        pair.reserve(2 if position < 128 else 5)
        pair.step(pair.segment(0, position, 1, pages[: position // 64 + 1]))
    pair.step(pair.segment(0, 10, 3, pages[:1], outputs=3))  # an edit: what lies beyond must not count


def _many_sequences(model: str, device: str, rng: Rng) -> None:
    """Prompts and decoding share steps, and two sequences share a page."""
    pair = _Pair(MODELS[model](), device, rng)
    pair.reserve(MAX_OUTPUTS + 2)
    pair.step(pair.segment(5, 0, 66, [0, 1]), pair.segment(2, 0, 1, [2]), pair.segment(63, 0, 9, [3], 0))
    pair.step(pair.segment(2, 1, 1, [2]), pair.segment(7, 64, 20, [0, 4]), pair.segment(5, 66, 1, [0, 1]))
    pair.step(pair.segment(63, 9, 1, [3]), pair.segment(7, 84, 1, [0, 4]), pair.segment(2, 2, 1, [2]))
    for count in MAX_OUTPUTS, 11:
        position = int(count == 11)
        pair.step(*(pair.segment(slot, position, 1, [slot + 2]) for slot in range(count)))


def _long(device: str, rng: Rng) -> None:
    pair, pages = _Pair(MODELS["float"](), device, rng), rng.permutation(10).tolist()
    pair.reserve(10)
    pair.step(pair.segment(1, 0, MAX_ROWS, pages[:8], outputs=MAX_OUTPUTS))
    pair.step(pair.segment(1, MAX_ROWS, 100, pages))
    pair.step(pair.segment(1, MAX_ROWS + 100, 1, pages))


def _recurrent_sequence(model: str, device: str, rng: Rng) -> None:
    """Segments shorter than the convolution and longer than any chunk, then decoding while states grow."""
    pair, pages, position = _Pair(_plan(model), device, rng), [1, 0, 3, 2], 0
    pair.reserve(4)
    for count, outputs, states in [
        (2, 2, (EMPTY, 0)),
        (1, 1, (0, 0)),
        (131, 0, (0, 0)),
        (64, 64, (0, 0)),
        (1, 1, (0, 0)),
        (1, 1, (0, 2)),
        (2, 1, (2, 2)),
        (1, 1, (2, 2)),
    ]:
        pair.reserve_states(states[1] + 1)
        pair.step(pair.segment(3, position, count, pages[: -(-(position + count) // 64)], outputs, states))
        position += count
    pair.step(pair.segment(3, 0, 1, pages[:1], 1, (EMPTY, 2)))  # a new sequence in a used state


def _snapshots(model: str, device: str, rng: Rng) -> None:
    """Sequences branch from state 1, which must outlast them, in steps that mix prompts with decoding."""
    pair = _Pair(_plan(model), device, rng)
    segment = pair.segment
    pair.reserve(12)
    pair.reserve_states(11)
    pair.step(segment(5, 0, 64, [0], 1, (EMPTY, 1)), segment(2, 0, 1, [1], 1, (EMPTY, 3)))
    pair.step(
        segment(2, 1, 1, [1], 1, (3, 3)),
        segment(5, 64, 1, [0, 2], 1, (1, 0)),
        segment(63, 64, 19, [0, 3], 19, (1, 4)),
        segment(7, 0, 5, [4], 0, (EMPTY, 2)),
    )
    pair.step(
        segment(7, 5, 1, [4], 1, (2, 2)),
        segment(63, 83, 1, [0, 3], 1, (4, 4)),
        segment(5, 65, 1, [0, 2], 1, (0, 0)),
    )
    pair.step(*(segment(slot, 64, 1, [0, slot], 1, (1, slot)) for slot in range(2, 11)))
    pair.step(*(segment(slot, 65, 1, [0, slot], 1, (slot, slot)) for slot in range(2, 7)))


def _recurrent_long(device: str, rng: Rng) -> None:
    pair, pages = _Pair(_plan("hybrid_float"), device, rng), list(range(9))
    pair.reserve(9)
    pair.reserve_states(1)
    pair.step(pair.segment(0, 0, MAX_ROWS, pages[:8], MAX_OUTPUTS))
    pair.step(pair.segment(0, MAX_ROWS, 1, pages, 1, (0, 0)))


def _program(model: str, device: str, pages: int) -> Program:
    program = _compile(_plan(model), device)
    program.reserve(pages)
    return program


def _sampling(model: str, device: str, rng: Rng) -> None:
    """Tokens are those that the reference draws from the device's logits, whether or not we ask for them."""
    program, words = _program(model, device, 10), -(-TINY.vocabulary // 32)
    seen, allowed = rng.integers(0, 1 << 32, (2, words), np.uint32)
    settings = [
        Sampling(),
        Sampling(penalty=1.5, seen=seen),
        Sampling(0.5, top_k=20, top_p=0.85),
        Sampling(2.0, top_k=3, penalty=1.2),
        Sampling(allowed=allowed),
        Sampling(1.0),
        Sampling(0.7, top_p=0.5),
        Sampling(1.5, min_p=0.2),
        Sampling(1.0, top_k=400, top_p=0.95, min_p=0.001),
        Sampling(1.0, top_k=10, penalty=0.7, seen=seen, allowed=allowed),
    ]
    wrong = 0
    for chosen in [settings] * 4 + [settings[:4]] * 2 + [[each] for each in settings]:
        draws = [replace(each, key=int(rng.integers(1 << 32))) for each in chosen]
        own = rng.integers(TINY.vocabulary, size=len(draws)).tolist()
        segments = [Segment(slot, 0, [own[slot]], [slot], 1, draw) for slot, draw in enumerate(draws)]
        full = program.submit(Step(segments, logits=True, logprobs=True))()
        assert full.logits is not None
        expected = list(map(sample, full.logits, draws, own))
        for tokens in full.tokens, program.submit(Step(segments))().tokens:
            wrong += sum(got != want for got, want in zip(tokens, expected, strict=True))
        logprobs = np.array(list(map(log_probability, full.logits, full.tokens)))
        require_close(np.array(full.logprobs), logprobs, 1e-4)
    require(wrong == 0, f"{wrong} sampled tokens differ")


def _scoring(device: str, rng: Rng) -> None:
    """The last rows of a prompt each draw the one token that they are allowed."""
    tokens, targets = (rng.integers(TINY.vocabulary, size=count).tolist() for count in (50, 37))
    draws = [Sampling(allowed=token_set([target], TINY.vocabulary)) for target in targets]
    step = Step([Segment(0, 0, tokens, [0], len(draws), draws)], logits=True, logprobs=True)
    result = _program("ternary", device, 1).submit(step)()
    assert result.logits is not None
    require(result.tokens == targets, "a forbidden token was drawn")
    require_close(
        np.array(result.logprobs), np.array(list(map(log_probability, result.logits, targets))), 1e-5
    )


def _look_ahead(device: str, rng: Rng) -> None:
    """A step that is queued behind the one that samples its token gets that token."""
    program = _program("ternary", device, 2)

    def step(position: int, tokens: list[int]) -> Step:
        draw = Sampling(1.0, key=position, penalty=1.3)
        segments = [Segment(slot, position, [token], [slot], 1, draw) for slot, token in enumerate(tokens)]
        return Step(segments)

    one_by_one = [[3, 4]]
    for position in range(6):
        one_by_one.append(program.submit(step(position, one_by_one[-1]))().tokens)
    queued, pending = [[3, 4]], program.submit(step(0, [3, 4]))
    for position in range(1, 7):
        following = program.submit(step(position, [PREVIOUS, PREVIOUS]))
        queued.append(pending().tokens)
        pending = following
    pending()
    require(queued == one_by_one, f"queued steps gave {queued}, but waiting for each gave {one_by_one}")


def cases() -> Iterator[Case]:
    for model in MODELS:
        yield Case(
            "model", f"{model}-one_sequence", partial(_one_sequence, model), model in ("ternary", "bitnet")
        )
    for model in "ternary", "bitnet", "float":
        yield Case("model", f"{model}-many_sequences", partial(_many_sequences, model), common=False)
    for model in "ternary", "bitnet":
        yield Case("model", f"{model}-sampling", partial(_sampling, model), common=model == "ternary")
    yield Case("model", "long", _long, common=False)
    yield Case("model", "scoring", _scoring, common=False)
    yield Case("model", "look_ahead", _look_ahead)
    for model in ROTATED:
        yield Case("model", f"{model}-one_sequence", partial(_one_sequence, model), common=False)
    yield Case("model", "rotated_1024-sampling", partial(_sampling, "rotated_1024"), common=False)
    for model in HYBRIDS:
        yield Case("model", f"{model}-one_sequence", partial(_recurrent_sequence, model), common=False)
    for model in "hybrid_float", "hybrid_tiled":
        yield Case("model", f"{model}-snapshots", partial(_snapshots, model), common=False)
    yield Case("model", "hybrid_float-long", _recurrent_long, common=False)
