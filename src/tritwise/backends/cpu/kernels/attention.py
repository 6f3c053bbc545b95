"""Causal attention over a paged float16 cache, in three stages: place, attend, merge.

Layout  In a page, each key head of each layer has its keys as [dimension][token] and then its values as
        [token][dimension]. Both products are then a broadcast times a vector, with no horizontal sum,
        and one routine serves both. Queries lie as [key head][row][head of the group].
Tiling  A unit is a few neighbouring queries of one sequence on one key head. Where there are too few
        such units for the threads, the pages are split among several, and `merge` weighs their results.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numba import float32, int32, int64, uint16

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels.prepare import apply_rms_norm
from tritwise.backends.cpu.simd.floats import (
    F16,
    F32,
    WIDTH,
    exp,
    from_half,
    load_floats,
    read_row,
    store_floats,
)
from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.simd.language import Static, get, helper, inline, prefetch, put, read
from tritwise.backends.cpu.simd.vector import (
    Vec,
    fma,
    lane,
    lane_numbers,
    load,
    load_across,
    load_down,
    load_rows,
    max_of,
    maximum,
    store,
    store_rows,
    sum_of,
    where_less,
    zeros,
)
from tritwise.step import PAGE_TOKENS

KEY_ROW = 2 * PAGE_TOKENS  # bytes of one dimension of a page's keys
TOP, TOTAL, FOOTER = 0, 4, 64  # a partial result is followed by its largest score and its sum of weights
LOWEST = -3e38


@dataclass(frozen=True)
class QueryTile(Static):
    queries: int
    vectors: int


class Heads(NamedTuple):
    qkv: int
    qkv_stride: int
    out: int
    out_stride: int
    rows: int
    kv_heads: int
    group: int  # query heads for each key head
    dims: int
    padded: int  # dims, in whole tiles
    layer: int  # offset in a page
    q_gain: int  # or 0
    q_eps: float
    k_gain: int
    k_eps: float
    pairs: int  # that RoPE turns
    turns: int  # float32 [rows][cos, sin][pairs]
    positions: int  # int32 [rows]
    row_pages: int  # int64 [rows]: the address of the page that the row is written to
    queries: int  # float32 [kv_heads][rows * group][padded]
    partials: int  # [kv_heads][rows * group][splits], each float32 [padded] and a footer
    tiles: int  # TileEntry [tile_count]
    tile_count: int
    splits: int
    score_stride: int


class TileEntry(NamedTuple):
    first: int  # query, counted as row * group + head
    count: int  # type: ignore[assignment]
    pages: int  # int64: the addresses of the sequence's pages


@inline
def _head_offset(a: Heads, kv_head: int) -> int:
    return a.layer + kv_head * KEY_ROW * (a.dims + a.padded)


@helper
def _turn(a: Heads, target: int, row: int, head: int, gain: int, eps: float) -> None:
    """Copy a head of a row, normed and turned."""
    read_row(target, a.padded, a.qkv + row * a.qkv_stride + 4 * head * a.dims, F32, 4, a.dims)
    if gain:
        apply_rms_norm(target, a.dims, gain, eps)
    for i in range(0, a.pairs, WIDTH):
        at, table, count = target + 4 * i, a.turns + 4 * (2 * row * a.pairs + i), a.pairs - i
        low, high = load_floats(at, F32, 4, count), load_floats(at + 4 * a.pairs, F32, 4, count)
        cos, sin = load_floats(table, F32, 4, count), load_floats(table + 4 * a.pairs, F32, 4, count)
        store_floats(at, F32, 4, count, low * cos - high * sin)
        store_floats(at + 4 * a.pairs, F32, 4, count, high * cos + low * sin)


def place_heads() -> Kernel:
    """A unit is one key head of one row: its queries go to `queries`, its key and value to the cache."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Heads, arguments)
        heads = a.kv_heads * a.group
        for unit in range(first, end):
            kv_head, row = divmod(unit, a.rows)
            for member in range(a.group):
                query = a.queries + 4 * (unit * a.group + member) * a.padded
                _turn(a, query, row, kv_head * a.group + member, a.q_gain, a.q_eps)
            _turn(a, scratch, row, heads + kv_head, a.k_gain, a.k_eps)
            token = get(int32, a.positions + 4 * row) % PAGE_TOKENS
            keys = get(int64, a.row_pages + 8 * row) + _head_offset(a, kv_head)
            value_at = keys + KEY_ROW * a.dims + 2 * token * a.padded
            source = a.qkv + row * a.qkv_stride + 4 * (heads + a.kv_heads + kv_head) * a.dims
            for i in range(0, a.padded, WIDTH):
                key = load(float32, scratch + 4 * i, WIDTH)
                store_floats(keys + i * KEY_ROW + 2 * token, F16, KEY_ROW, a.dims - i, key)
                store_floats(value_at + 2 * i, F16, 2, WIDTH, load_floats(source + 4 * i, F32, 4, a.dims - i))

    return kernel


@inline
def _product(
    tile: QueryTile, sums: Vec, left: int, apart: int, right: int, step: int, terms: int, ahead: int
) -> Vec:
    """sums[query] += left[query, :terms] @ right[:terms], prefetching as many bytes from `ahead` on."""
    for term in range(terms):
        for line in range(0, 2 * LANES * tile.vectors, 64):
            prefetch(ahead + term * 2 * LANES * tile.vectors + line)
        halves = load_across(uint16, right + term * step, LANES, tile.vectors, 2 * LANES)
        sums = fma(load_down(float32, left + 4 * term, 1, tile.queries, apart), from_half(halves), sums)
    return sums


@helper
def _soften(scores: int, length: int, visible: int, scale: float, footer: int) -> None:
    """Turn the first `visible` of `length` scores into weights, and the rest into zeros."""
    nothing = zeros(float32, 1, 1, WIDTH)
    tops, sums = nothing + LOWEST, nothing
    for i in range(0, visible, WIDTH):
        seen = where_less(lane_numbers(WIDTH), visible - i, load(float32, scores + 4 * i, WIDTH), tops)
        tops = maximum(tops, seen)
    top = max_of(tops)
    for i in range(0, length, WIDTH):
        weights = exp((load(float32, scores + 4 * i, WIDTH) - top) * scale)
        weights = where_less(lane_numbers(WIDTH), visible - i, maximum(weights, 1e-30), nothing)
        store(scores + 4 * i, weights)  # the floor keeps slow subnormals out of the next product
        sums += weights
    put(float32, footer + TOP, top * scale)
    put(float32, footer + TOTAL, sum_of(sums))


def attend(tile: QueryTile) -> Kernel:
    across = LANES * tile.vectors

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Heads, arguments)
        result_bytes, value_offset = 4 * a.padded + FOOTER, KEY_ROW * a.dims
        results, scores = scratch, scratch + tile.queries * result_bytes
        for unit in range(first, end):
            rest, split = divmod(unit, a.splits)
            kv_head, index = divmod(rest, a.tile_count)
            entry = read(TileEntry, a.tiles + 24 * index)
            length = get(int32, a.positions + 4 * ((entry.first + entry.count - 1) // a.group)) + 1
            pages = (length + PAGE_TOKENS - 1) // PAGE_TOKENS
            low, high = pages * split // a.splits, pages * (split + 1) // a.splits
            length = min(length, high * PAGE_TOKENS) - low * PAGE_TOKENS
            query, offset = kv_head * a.rows * a.group + entry.first, _head_offset(a, kv_head)
            queries, table = a.queries + 4 * query * a.padded, entry.pages + 8 * low

            for page in range(high - low):
                keys = get(int64, table + 8 * page) + offset
                last = page + 1 == high - low
                ahead = offset + (
                    get(int64, table) + value_offset if last else get(int64, table + 8 * page + 8)
                )
                for token in range(0, min(PAGE_TOKENS, length - page * PAGE_TOKENS), across):
                    sums = zeros(float32, tile.queries, tile.vectors, LANES)
                    coming = ahead + 2 * token * a.dims
                    sums = _product(
                        tile, sums, queries, 4 * a.padded, keys + 2 * token, KEY_ROW, a.dims, coming
                    )
                    store_rows(scores + 4 * (page * PAGE_TOKENS + token), sums, a.score_stride)

            for i in range(tile.queries):  # spare queries see nothing
                visible, result = 0, results + i * result_bytes
                if i < entry.count:
                    visible = (
                        get(int32, a.positions + 4 * ((entry.first + i) // a.group)) + 1 - low * PAGE_TOKENS
                    )
                read_row(result, a.padded, 0, F32, 4, 0)
                _soften(
                    scores + i * a.score_stride,
                    length,
                    min(visible, length),
                    a.dims**-0.5,
                    result + 4 * a.padded,
                )

            for page in range(high - low):
                values = get(int64, table + 8 * page) + offset + value_offset
                ahead = get(int64, table + 8 * min(page + 1, high - low - 1)) + offset + value_offset
                weights, terms = (
                    scores + 4 * page * PAGE_TOKENS,
                    min(PAGE_TOKENS, length - page * PAGE_TOKENS),
                )
                for dim in range(0, a.padded, across):
                    sums = load_rows(
                        float32, results + 4 * dim, LANES, tile.queries, tile.vectors, result_bytes
                    )
                    coming = ahead + KEY_ROW * dim
                    sums = _product(
                        tile, sums, weights, a.score_stride, values + 2 * dim, 2 * a.padded, terms, coming
                    )
                    store_rows(results + 4 * dim, sums, result_bytes)

            for i in range(entry.count):
                target, floats = (
                    a.partials + ((query + i) * a.splits + split) * result_bytes,
                    result_bytes // 4,
                )
                read_row(target, floats, results + i * result_bytes, F32, 4, floats)

    return kernel


def merge_heads() -> Kernel:
    """A unit is one query."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Heads, arguments)
        result_bytes = 4 * a.padded + FOOTER
        for query in range(first, end):
            results = a.partials + query * a.splits * result_bytes
            top, total = float32(LOWEST), float32(0)
            for split in range(a.splits):
                top = max(top, get(float32, results + (split + 1) * result_bytes - FOOTER + TOP))
            for split in range(a.splits):
                footer = results + (split + 1) * result_bytes - FOOTER
                weight = lane(exp(load(float32, footer + TOP, 1) - top), 0)
                put(float32, scratch + 4 * split, weight)
                total += weight * get(float32, footer + TOTAL)
            kv_head, rest = divmod(query, a.rows * a.group)
            row, member = divmod(rest, a.group)
            out = a.out + row * a.out_stride + 4 * (kv_head * a.group + member) * a.dims
            for i in range(0, a.dims, WIDTH):
                sums = zeros(float32, 1, 1, WIDTH)
                for split in range(a.splits):
                    part = load(float32, results + split * result_bytes + 4 * i, WIDTH)
                    sums = fma(part, get(float32, scratch + 4 * split), sums)
                store_floats(out + 4 * i, F32, 4, a.dims - i, sums * (float32(1) / total))

    return kernel
