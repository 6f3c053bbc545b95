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
    sigmoid,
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
SCORE_ROW = 4 * PAGE_TOKENS
LOWEST = -3e38
FLOOR = -60.0  # of a score below the top: keeps slow subnormals out of the second product
STREAMS = 4  # the next page is prefetched in this many: one would get two thirds of the bandwidth
Strided = tuple[int, int]  # an address, and the bytes from there to the next row


@dataclass(frozen=True)
class QueryTile(Static):
    queries: int
    vectors: int
    dims: int
    padded: int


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
    gates: int  # their offset in a row of `qkv`, or 0


class TileEntry(NamedTuple):
    first: int  # query, counted as row * group + head
    queries: int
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
            for member in range(a.group + 2):  # the next row's queries, key and value
                head = kv_head * a.group + member if member < a.group else heads + kv_head
                head += a.kv_heads * (member > a.group)
                for i in range(0, 4 * a.dims, 64):
                    prefetch(a.qkv + (row + 2) * a.qkv_stride + 4 * head * a.dims + i)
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
def _term(tile: QueryTile, sums: Vec, left: Strided, right: Strided, term: int) -> Vec:
    halves = load_across(uint16, right[0] + term * right[1], LANES, tile.vectors, 2 * LANES)
    return fma(load_down(float32, left[0] + 4 * term, 1, tile.queries, left[1]), from_half(halves), sums)


@inline
def _product(tile: QueryTile, sums: Vec, left: Strided, right: Strided, terms: int, coming: Strided) -> Vec:
    """sums[query] += left[query, :terms] @ right[:terms], prefetching as many bytes from `coming`."""
    width, whole = 2 * LANES * tile.vectors, terms // STREAMS
    for i in range(whole):
        for stream in range(STREAMS):
            for line in range(0, width, 64):
                prefetch(coming[0] + stream * coming[1] + i * width + line)
            sums = _term(tile, sums, left, right, i * STREAMS + stream)
    for term in range(whole * STREAMS, terms):
        sums = _term(tile, sums, left, right, term)
    return sums


@inline
def _score_at(tile: QueryTile, scores: int, token: int) -> int:
    """Scores lie as [page][query][token], so that the products' strides are constants."""
    return scores + token // PAGE_TOKENS * tile.queries * SCORE_ROW + token % PAGE_TOKENS * 4


@inline
def _score(tile: QueryTile, queries: int, pages: int, offset: int, length: int, scores: int) -> None:
    """`pages` lists the addresses of the pages that hold `length` tokens."""
    key_bytes, left = KEY_ROW * tile.dims, (queries, 4 * tile.padded)
    for first in range(0, length, PAGE_TOKENS):
        entry = pages + first // PAGE_TOKENS * 8
        keys = get(int64, entry) + offset
        ahead = get(int64, entry + 8) if first + PAGE_TOKENS < length else get(int64, pages) + key_bytes
        for token in range(0, min(PAGE_TOKENS, length - first), LANES * tile.vectors):
            sums = zeros(float32, tile.queries, tile.vectors, LANES)
            coming = ahead + offset + 2 * token * tile.dims // STREAMS, key_bytes // STREAMS
            sums = _product(tile, sums, left, (keys + 2 * token, KEY_ROW), tile.dims, coming)
            store_rows(_score_at(tile, scores, first + token), sums, SCORE_ROW)


@inline
def _soften(tile: QueryTile, scores: int, length: int, visible: int, footer: int) -> None:
    """Turn the first `visible` of a query's `length` scores into weights, and the rest into zeros."""
    nothing, scale = zeros(float32, 1, 1, WIDTH), float32(tile.dims**-0.5)
    tops, sums = nothing + LOWEST, nothing
    for i in range(0, visible, WIDTH):
        some = load(float32, _score_at(tile, scores, i), WIDTH)
        tops = maximum(tops, where_less(lane_numbers(WIDTH), visible - i, some, tops))
    top = max_of(tops)
    for i in range(0, length, WIDTH):
        at = _score_at(tile, scores, i)
        weights = exp(maximum((load(float32, at, WIDTH) - top) * scale, FLOOR))
        weights = where_less(lane_numbers(WIDTH), visible - i, weights, nothing)
        store(at, weights)
        sums += weights
    put(float32, footer + TOP, top * scale)
    put(float32, footer + TOTAL, sum_of(sums))


@inline
def _mix(tile: QueryTile, weights: int, pages: int, offset: int, length: int, results: int) -> None:
    """Add up the values, weighted."""
    result_bytes, offset = 4 * tile.padded + FOOTER, offset + KEY_ROW * tile.dims
    for first in range(0, length, PAGE_TOKENS):
        entry, terms = pages + first // PAGE_TOKENS * 8, min(PAGE_TOKENS, length - first)
        values, ahead = get(int64, entry) + offset, get(int64, entry + 8 * (first + terms < length)) + offset
        for dim in range(0, tile.padded, LANES * tile.vectors):
            sums = load_rows(float32, results + 4 * dim, LANES, tile.queries, tile.vectors, result_bytes)
            left, right = (_score_at(tile, weights, first), SCORE_ROW), (values + 2 * dim, 2 * tile.padded)
            coming = ahead + KEY_ROW // STREAMS * dim, KEY_ROW // STREAMS * tile.padded
            store_rows(results + 4 * dim, _product(tile, sums, left, right, terms, coming), result_bytes)


@inline
def _seen(a: Heads, query: int) -> int:
    return get(int32, a.positions + 4 * (query // a.group)) + 1


def attend(tile: QueryTile) -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Heads, arguments)
        result_bytes = 4 * a.padded + FOOTER
        results, scores = scratch, scratch + tile.queries * result_bytes
        for unit in range(first, end):
            rest, split = divmod(unit, a.splits)
            kv_head, index = divmod(rest, a.tile_count)
            entry = read(TileEntry, a.tiles + 24 * index)
            seen = _seen(a, entry.first + entry.queries - 1)
            count = (seen + PAGE_TOKENS - 1) // PAGE_TOKENS
            low, high = count * split // a.splits, count * (split + 1) // a.splits
            length = min(seen, high * PAGE_TOKENS) - low * PAGE_TOKENS
            query, offset = kv_head * a.rows * a.group + entry.first, _head_offset(a, kv_head)

            _score(tile, a.queries + 4 * query * a.padded, entry.pages + 8 * low, offset, length, scores)
            for i in range(tile.queries):  # spare queries see nothing
                visible = _seen(a, entry.first + i) - low * PAGE_TOKENS if i < entry.queries else 0
                footer = results + i * result_bytes + 4 * a.padded
                read_row(results + i * result_bytes, a.padded, 0, F32, 4, 0)
                _soften(tile, scores + i * SCORE_ROW, length, min(visible, length), footer)
            _mix(tile, scores, entry.pages + 8 * low, offset, length, results)
            for i in range(entry.queries):
                target = a.partials + ((query + i) * a.splits + split) * result_bytes
                read_row(target, result_bytes // 4, results + i * result_bytes, F32, 4, result_bytes // 4)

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
            column = 4 * (kv_head * a.group + member) * a.dims
            out, gates = a.out + row * a.out_stride + column, a.qkv + row * a.qkv_stride + a.gates + column
            for i in range(0, a.dims, WIDTH):
                sums = zeros(float32, 1, 1, WIDTH)
                for split in range(a.splits):
                    part = load(float32, results + split * result_bytes + 4 * i, WIDTH)
                    sums = fma(part, get(float32, scratch + 4 * split), sums)
                if a.gates:
                    sums *= sigmoid(load_floats(gates + 4 * i, F32, 4, a.dims - i))
                store_floats(out + 4 * i, F32, 4, a.dims - i, sums * (float32(1) / total))

    return kernel
