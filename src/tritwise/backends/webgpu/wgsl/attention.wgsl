{# Attention on a paged float16 cache.

   With `store`, a workgroup makes its row's key and value and puts them in the cache. With `attend`, it
   attends. It may do both only if the step has no other row, and then uses its own copy of that key
   and value, since another workgroup may be the one that stores them.

   Cache   [head, page] of keys [QUADS, PAGE] then values [PAGE, QUADS], in quads of float16.
   Tiling  A workgroup has QUERIES that read the same keys: HEADS heads of ROWS rows of a segment. It
           takes SPAN positions at a time, with an online softmax. A thread scores one of SLICES slices
           of one key, then sums one quad of every PARTS-th value. Both are fetched a barrier before
           they are used, as drivers otherwise wait for each load in turn. Scalars of four queries
           travel together, as a pack.
   Splits  With `split`, params.splits workgroups take turns along the context and leave partial
           results for `merge.wgsl`. #}
# extends "kernel.wgsl"
# block kernel
# from "macros.wgsl" import buffer, reductions, spread with context
# include "step.wgsl"
# include "qkv.wgsl"
# set quads = shape.head_dim // 4
# set queries = heads * rows if attend else 0
# set packs = (queries + 3) // 4
# set vectors = queries + (2 if store else 0)
const PAGE = {{ page_tokens }}u;
const SHARING = QUERY_HEADS / KV_HEADS;
const HEADS = {{ heads }}u;
const ROWS = {{ rows }}u;
const QUERIES = {{ queries }}u;
const TURNED = {{ shape.turned }}u;
{{ buffer("gains", "f32") }}
{{ buffer("tables", "u32") }}
{{ buffer("cache", "vec2<u32>") }}

struct Work {
    row: u32,
    row_count: u32,
    last: u32,  // the position of the last row
    slot: u32,
    head: u32,  // the first query head
    split: u32,
}

var<workgroup> vectors: array<vec4<f32>, {{ vectors * quads }}>;  // the queries, then the key and the value
var<workgroup> squares: array<f32, {{ vectors * quads }}>;
var<workgroup> fresh: array<vec2<u32>, 2u * QUADS>;  // the key and the value as the cache has them

fn page_at(work: Work, position: u32) -> u32 {
    let page = tables[work.slot * params.table_length + position / PAGE];
    let head_length = arrayLength(&cache) / params.head_count;
    return (work.head / SHARING - params.first_head) * head_length + page * 2u * PAGE * QUADS;
}

fn key_at(position: u32, quad: u32) -> u32 { return quad * PAGE + position % PAGE; }
fn value_at(position: u32, quad: u32) -> u32 { return (PAGE + position % PAGE) * QUADS + quad; }

// Dimension i of the head at `start` in qkv, times its gain and turned. Norming commutes with both.
fn turned(start: u32, gain: u32, row: u32, i: u32) -> f32 {
    let own = qkv[start + i] * gains[gain + i];
# if shape.turned
    let pair = i % TURNED;
    let other = select(pair, pair + TURNED, i < TURNED);
    let turn = entries[row].turns[params.first_turn + pair];
    let partner = qkv[start + other] * gains[gain + other];
    return select(own, own * turn.x + select(partner, -partner, i < TURNED) * turn.y, i < 2u * TURNED);
# else
    return own;
# endif
}

fn read_vectors(work: Work) {
# call spread(vectors * quads)
    let vector = item / QUADS;
    let is_query = vector < QUERIES;
    let row = work.row + select(0u, min(vector / HEADS, work.row_count - 1u), is_query);
    let kv = QUERY_HEADS + work.head / SHARING + select(0u, KV_HEADS, vector > QUERIES);
    let head = select(kv, work.head + vector % HEADS, is_query);
    let start = (row * ROW_HEADS + head) * 4u * QUADS;
    let gain = select(4u * QUADS, 0u, is_query);
    let at = indices(item % QUADS);
    let raw = vec4({% for i in "xyzw" %}qkv[start + at.{{ i }}], {% endfor %});
    squares[item] = dot(raw, raw);
    let ready = vec4({% for i in "xyzw" %}turned(start, gain, row, at.{{ i }}), {% endfor %});
    vectors[item] = select(ready, raw, vector > QUERIES);
# endcall
    workgroupBarrier();
}

// Norms the queries and the key, and stores the key and the value in `page` if this workgroup `stores`.
fn finish_vectors(page: u32, position: u32, stores: bool) {
# call spread(vectors * quads)
    let vector = item / QUADS;
    var sum = 0.0;
    for (var i = 0u; i < QUADS; i++) { sum += squares[vector * QUADS + i]; }
    let mean = sum / {{ shape.head_dim }}.0;
    if (vector < QUERIES) {
        let scale = {{ "inverseSqrt(mean + params.q_eps)" if shape.q_norm else "1.0" }};
        vectors[item] *= {{ shape.head_dim ** -0.5 }} * scale;
    }
#   if store
    else {
        let is_key = vector == QUERIES;
        let scale = {{ "select(1.0, inverseSqrt(mean + params.k_eps), is_key)" if shape.k_norm else "1.0" }};
        let halves = join_halves(narrow_float16(vectors[item] * scale));
        fresh[item - QUERIES * QUADS] = halves;
        let at = select(value_at(position, item % QUADS), key_at(position, item % QUADS), is_key);
        if (stores) { cache[page + at] = halves; }
    }
#   endif
# endcall
}

# if attend
#   set key_quads = (quads * span + threads - 1) // threads
#   set value_quads = span // parts
const SPAN = {{ span }}u;
const SLICES = THREADS / SPAN;
const PARTS = {{ parts }}u;
const LOWEST = -3e38;
{{ buffer("out", "vec4<f32>") }}
#   set used = ".x" if queries == 1 else ""
{{ reductions("pack", "f32" if used else "vec4<f32>", ["sum", "max"]) }}
var<workgroup> shares: array<vec4<f32>, {{ packs }}u * THREADS>;  // of the scores, and at last of the result
var<workgroup> weights: array<vec4<f32>, {{ packs }}u * SPAN>;
var<private> keys: array<vec2<u32>, {{ key_quads }}>;
var<private> values: array<vec2<u32>, {{ value_quads }}>;

fn key_quad(i: u32) -> u32 { return i * SLICES + thread / SPAN; }
fn value_offset(i: u32) -> u32 { return i * PARTS + thread / QUADS % PARTS; }

fn fetch_keys(work: Work, first: u32) {
    let position = min(first + thread % SPAN, work.last);
    let page = page_at(work, position);
#   for i in range(key_quads)
    keys[{{ i }}] = cache[page + key_at(position, min(key_quad({{ i }}u), QUADS - 1u))];
#   endfor
}

fn fetch_values(work: Work, first: u32) {
#   for i in range(value_quads)
#     set page = i * parts // page_tokens
#     if i * parts % page_tokens == 0
    let page{{ page }} = page_at(work, min(first + {{ page }}u * PAGE, work.last));
#     endif
    values[{{ i }}] = cache[page{{ page }} + value_at(first + value_offset({{ i }}u), thread % QUADS)];
#   endfor
}

fn share_scores(work: Work, first: u32) {
    var scores: array<vec4<f32>, {{ packs }}>;
#   for i in range(key_quads)
    if (QUADS % SLICES == 0u || key_quad({{ i }}u) < QUADS) {
        var halves = keys[{{ i }}];
#     if store
        if (first + thread % SPAN == work.last) { halves = fresh[key_quad({{ i }}u)]; }
#     endif
        let key = widen_float16(halves);
#     for q in range(queries)
        scores[{{ q // 4 }}][{{ q % 4 }}] += dot(key, vectors[{{ q }}u * QUADS + key_quad({{ i }}u)]);
#     endfor
    }
#   endfor
#   for p in range(packs)
    shares[{{ p }}u * THREADS + thread] = scores[{{ p }}];
#   endfor
    workgroupBarrier();
}

fn score_of(pack: u32) -> vec4<f32> {
    var score = vec4(0.0);
    if (thread < SPAN) {
        for (var i = 0u; i < SLICES; i++) { score += shares[pack * THREADS + i * SPAN + thread]; }
    }
    return score;
}

fn attend(work: Work, first_position: u32) {
    var sums: array<vec4<f32>, QUERIES>;
#   for p in range(packs)
    let horizon{{ p }} = min(first_position + indices({{ p }}u) / HEADS, vec4(work.last));
    var top{{ p }} = vec4(LOWEST);
    var mass{{ p }} = vec4(0.0);
#   endfor

    for (var first = work.split * SPAN; first <= work.last; first += params.splits * SPAN) {
        let next = first + params.splits * SPAN;
        share_scores(work, first);
        if (next <= work.last) { fetch_keys(work, next); }
#   for p in range(packs)
        let score{{ p }} = score_of({{ p }}u);
        let visible{{ p }} = (vec4(first + thread) <= horizon{{ p }}) & vec4(thread < SPAN);
        let best{{ p }} = max_pack(select(vec4(LOWEST), score{{ p }}, visible{{ p }}){{ used }});
        let higher{{ p }} = max(top{{ p }}, vec4(best{{ p }}));
        let fade{{ p }} = exp(max(top{{ p }} - higher{{ p }}, vec4(-200.0)));
        let weight{{ p }} = select(vec4(0.0), exp(score{{ p }} - higher{{ p }}), visible{{ p }});
        top{{ p }} = higher{{ p }};
        mass{{ p }} = mass{{ p }} * fade{{ p }} + weight{{ p }};
        if (thread < SPAN) { weights[{{ p }}u * SPAN + thread] = weight{{ p }}; }
#   endfor
        workgroupBarrier();

#   for q in range(queries)
        sums[{{ q }}] *= fade{{ q // 4 }}[{{ q % 4 }}];
#   endfor
#   for i in range(value_quads)
        {
            // A page may hold anything beyond the last position, and a weight of 0 would not hide a NaN.
            let offset = value_offset({{ i }}u);
            var halves = select(vec2(0u), values[{{ i }}], first + offset <= work.last);
#     if store
            if (first + offset == work.last) { halves = fresh[QUADS + thread % QUADS]; }
#     endif
            let value = widen_float16(halves);
#     for q in range(queries)
#       if q % 4 == 0
            let pack{{ q // 4 }} = weights[{{ q // 4 }}u * SPAN + offset];
#       endif
            sums[{{ q }}] = fma(value, vec4(pack{{ q // 4 }}[{{ q % 4 }}]), sums[{{ q }}]);
#     endfor
        }
#   endfor
        if (next <= work.last) { fetch_values(work, next); }
    }

#   for p in range(packs)
    mass{{ p }} = vec4(sum_pack(mass{{ p }}{{ used }}));
#   endfor
#   for q in range(queries)
#     if q
    workgroupBarrier();
#     endif
    shares[thread] = sums[{{ q }}];
    workgroupBarrier();
    if (thread < QUADS && {{ q }}u / HEADS < work.row_count) {
        var sum = vec4(0.0);
        for (var i = 0u; i < PARTS; i++) { sum += shares[i * QUADS + thread]; }
        let head = (work.row + {{ q }}u / HEADS) * QUERY_HEADS + work.head + {{ q }}u % HEADS;
        let mass = mass{{ q // 4 }}[{{ q % 4 }}];
#     if split
        let start = (head * params.splits + work.split) * (QUADS + 1u);
        out[start + thread] = sum;
        if (thread == 0u) { out[start + QUADS] = vec4(top{{ q // 4 }}[{{ q % 4 }}], mass, 0.0, 0.0); }
#     else
        out[head * QUADS + thread] = sum / mass * gate_of(head, thread);
#     endif
    }
#   endfor
}
# endif

fn run(group: u32) {
    // Late rows have the most to read, so they go first.
    let per_row = params.head_count * SHARING / HEADS * params.splits;
    let row = (params.groups - 1u - group) / per_row;
    let head = params.first_head * SHARING + group % per_row / params.splits * HEADS;
    let position = entries[row].position;
    let count = min(entries[row].followers, ROWS);
    let work = Work(row, count, position + count - 1u, entries[row].slot, head, group % params.splits);
    if (count == 0u || entries[row].rank % ROWS != 0u) { return; }

    let page = page_at(work, position);
# if attend
    fetch_keys(work, work.split * SPAN);
    fetch_values(work, work.split * SPAN);
# endif
    read_vectors(work);
    finish_vectors(page, position, head % SHARING == 0u && work.split == 0u);
# if attend
    workgroupBarrier();
    attend(work, position);
# endif
}
# endblock
