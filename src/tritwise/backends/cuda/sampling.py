"""Drawing a token from each row of logits, as `reference/sampling.py` defines it, with no sort.

Survey  Many programs apply the penalty and the mask, draw the noise, and note each block's largest logit.
Draw    One program a row. Only blocks whose largest logit could be kept are read again; for top-k, that is
        about k of them, and the k-th logit is found by bisection. Top-p is met by rejection: take the winner,
        weigh the tokens that are likelier than it, and if they already hold top_p, draw again among those.
"""

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import message, ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_above

BLOCK = tl.constexpr(128)  # tokens
SURVEYED = tl.constexpr(8)  # blocks to a program
GATHERED = tl.constexpr(64)  # blocks at once
REACH = tl.constexpr(30.0)  # noise spans less than this, and what lies further down weighs under 1e-13
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _members(words: tl.tensor, start: tl.tensor, ids: tl.tensor, live: tl.tensor) -> tl.tensor:
    tokens = (words + start).to(tl.pointer_type(tl.int32))
    return tl.load(tokens + ids // 32, live & (start != 0), 0) >> ids % 32 & 1 != 0


@triton.jit
def _mix(h: tl.tensor) -> tl.tensor:
    h = (h ^ h >> 16) * 0x85EBCA6B
    h = (h ^ h >> 13) * 0xC2B2AE35
    return h ^ h >> 16


@triton.jit
def _gumbel(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """-log(-log(1 - u)). Small u take a series, and large ones their complement, so neither loses bits."""
    bits = _mix(_mix(ids.to(tl.uint32)) + key.to(tl.uint32))
    u, complement = (bits.to(tl.float32) + 0.5) * 2**-32, ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2**-32
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(complement)))


@triton.jit(do_not_specialize_on_alignment=["outputs"])
def survey_kernel(
    logits: tl.tensor,
    words: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.tensor,
    blocks: tl.tensor,
    vocabulary: tl.tensor,
    BLOCKS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Fill `tokens` [rows, 2, BLOCKS, BLOCK] with adjusted logits and noise, and `blocks` [rows, 4, BLOCKS]
    with the largest adjusted logit, the largest raw one, and the raw weight relative to that."""
    ptx.release(HOPPER)
    row, block = tl.program_id(1), tl.program_id(0) * SURVEYED + tl.arange(0, SURVEYED)[:, None]
    ids, draw = block * BLOCK + tl.arange(0, BLOCK)[None, :], outputs + row * message.OUTPUT_WORDS
    live, penalty, allowed = ids < vocabulary, _float(draw + message.PENALTY), tl.load(draw + message.ALLOWED)
    repeated = _members(words, tl.load(draw + message.SEEN), ids, live)
    permitted = (allowed == 0) | _members(words, allowed, ids, live)
    noise = _gumbel(tl.load(draw + message.KEY), ids)
    own = words + tl.load(draw + message.ROW) * message.ROW_WORDS + message.TOKEN
    ptx.wait(HOPPER)
    raw = tl.load(logits + row * vocabulary + ids, live, -INFINITY)
    penalised = tl.where(raw > 0, tl.div_rn(raw, penalty), raw * penalty)
    adjusted = tl.where(permitted, tl.where(repeated | (ids == tl.load(own)), penalised, raw), -INFINITY)
    tokens += row * 2 * BLOCKS * BLOCK
    tl.store(tokens + ids, adjusted)
    tl.store(tokens + BLOCKS * BLOCK + ids, noise)
    raw_top = ptx.larger(tl.reduce(raw, 1, ptx.larger, keep_dims=True), -1e38)
    blocks += row * 4 * BLOCKS + block
    tl.store(blocks, tl.max(adjusted, 1, keep_dims=True))
    tl.store(blocks + BLOCKS, raw_top)
    tl.store(blocks + 2 * BLOCKS, tl.sum(tl.exp(raw - raw_top), 1, keep_dims=True))


@triton.jit
def _gather(tokens: tl.tensor, chosen: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tuple:
    index = first + tl.arange(0, GATHERED)[:, None]
    ids = tl.load(chosen + index, index < count, 0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return ids, tl.load(tokens + ids, index < count, -INFINITY)


@triton.jit
def _kth_largest(
    values: tl.tensor,
    tokens: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
) -> tl.tensor:
    """A bound of at least `low` that only the k largest reach, and their equals.

    They are among `values` and, unless `tokens` is None, the chosen blocks after the first GATHERED.
    """
    high = top + tl.abs(top) * 1e-6 + 1e-30
    middle = low / 2 + high / 2
    while (low < middle) & (middle < high):
        reached = (values >= middle).to(tl.int32)
        if tokens is not None:
            for first in range(GATHERED, count, GATHERED):
                reached += (_gather(tokens, chosen, first, count)[1] >= middle).to(tl.int32)
        found = tl.sum(reached)
        low, high = tl.where(found >= k, middle, low), tl.where(found <= k, middle, high)
        middle = low / 2 + high / 2
    return low


@triton.jit
def _contest(
    tokens: tl.tensor,
    noise: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    bounds: tl.tuple,
    top: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
) -> tl.tuple:
    """Of the tokens that reach the first bound and exceed the second: the winner, and their total weight."""
    best, mass = tl.full((GATHERED, BLOCK), -INFINITY, tl.float32), tl.zeros((GATHERED, BLOCK), tl.float32)
    winner = tl.zeros((GATHERED, BLOCK), tl.int32)
    for first in range(0, count, GATHERED):
        ids, values = _gather(tokens, chosen, first, count)
        scaled = tl.where(
            (values >= bounds[0]) & (values > bounds[1]), (values - top) / temperature, -INFINITY
        )
        weight = tl.exp(scaled)
        score = tl.where(weight >= min_p, scaled + tl.load(noise + ids), -INFINITY)
        winner, best, mass = tl.where(score > best, ids, winner), tl.maximum(score, best), mass + weight
    return tl.max(tl.where(best == tl.max(best), winner, 0)), tl.sum(mass)


@triton.jit
def _draw(
    tokens: tl.tensor,
    chosen: tl.tensor,
    tops: tl.tensor,
    top: tl.tensor,
    draw: tl.tensor,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    temperature, k = _float(draw + message.TEMPERATURE), tl.load(draw + message.TOP_K).to(tl.int32)
    top_p, min_p = _float(draw + message.TOP_P), _float(draw + message.MIN_P)
    low = tl.maximum(top - REACH * temperature, -1e38)
    if k > 0:
        low = _kth_largest(tops, None, None, 0, k, low, top)
    wanted = (tops >= low).to(tl.int32)
    count, noise = tl.sum(wanted), tokens + BLOCKS * BLOCK
    tl.store(chosen + tl.cumsum(wanted) - 1, tl.arange(0, tops.numel), wanted != 0)
    tl.debug_barrier()
    if k > 0:
        low = _kth_largest(_gather(tokens, chosen, 0, count)[1], tokens, chosen, count, k, low, top)
    token, total = _contest(tokens, noise, chosen, count, (low, -INFINITY), top, temperature, min_p)
    doubtful = top_p < 1
    while doubtful:
        bounds = low, tl.load(tokens + token)
        likelier, mass = _contest(tokens, noise, chosen, count, bounds, top, temperature, min_p)
        doubtful = (mass > 0) & (mass >= top_p * total)
        token = tl.where(doubtful, likelier, token)
    return token


@triton.jit(do_not_specialize_on_alignment=["outputs"])
def draw_kernel(
    logits: tl.tensor,
    words: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.tensor,
    blocks: tl.tensor,
    sampled: tl.tensor,
    results: tl.tensor,
    vocabulary: tl.tensor,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Write each row's token to its slot of `sampled`, and to `results` with its log probability's bits."""
    row, block = tl.program_id(0), tl.arange(0, WIDTH)
    draw = outputs + row * message.OUTPUT_WORDS
    slot = tl.load(words + tl.load(draw + message.ROW) * message.ROW_WORDS + message.SLOT)
    key, temperature = tl.load(draw + message.KEY), _float(draw + message.TEMPERATURE)
    ptx.wait(HOPPER)
    if key < 0:
        return
    tokens += row * 2 * BLOCKS * BLOCK
    blocks += row * 4 * BLOCKS
    tops = tl.load(blocks + block, block < BLOCKS, -INFINITY)
    raw_tops = tl.load(blocks + BLOCKS + block, block < BLOCKS, -INFINITY)
    raw_weights = tl.load(blocks + 2 * BLOCKS + block, block < BLOCKS, 0.0)
    top, best_block = tl.max(tops, 0, return_indices=True)
    raw_top = tl.reduce(raw_tops, 0, ptx.larger)
    normaliser = tl.log(tl.sum(raw_weights * tl.exp(raw_tops - raw_top)))
    if not raw_top < INFINITY:
        token = -1
    elif temperature > 0 and top > -INFINITY:
        token = _draw(tokens, (blocks + 3 * BLOCKS).to(tl.pointer_type(tl.int32)), tops, top, draw, BLOCKS)
    else:
        token = best_block * BLOCK + tl.argmax(tl.load(tokens + best_block * BLOCK + tl.arange(0, BLOCK)), 0)
    logprob = tl.load(logits + row * vocabulary + tl.maximum(token, 0)) - raw_top - normaliser
    tl.store(sampled + slot, token)
    tl.store(results + 2 * row, token)
    tl.store(results + 2 * row + 1, logprob.to(tl.int32, bitcast=True))


def sample(
    gpu: Gpu,
    logits: torch.Tensor,
    words: torch.Tensor,
    outputs: torch.Tensor,
    sampled: torch.Tensor,
    results: torch.Tensor,
) -> None:
    rows, vocabulary = logits.shape
    programs = ceil_div(vocabulary, SURVEYED.value * BLOCK.value)
    blocks = programs * SURVEYED.value
    shared = logits, words, outputs, gpu.empty(rows, 2, blocks, BLOCK.value), gpu.empty(rows, 4, blocks)
    gpu.launch(survey_kernel, (programs, rows), *shared, vocabulary, blocks, num_warps=8)
    gpu.launch(
        draw_kernel, (rows,), *shared, sampled, results, vocabulary, blocks, power_above(blocks), num_warps=16
    )
