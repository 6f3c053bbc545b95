{# Attention on a paged float16 cache. A workgroup stores one key and value head of a row (`store`), or
   attends (`attend`), or both when the step has only that row.

   Cache   [head, page] of keys [QUADS, PAGE] then values [PAGE, QUADS], in quads of float16.
   Tiling  A workgroup has QUERIES that read the same keys: `heads` heads of `rows` rows of a segment.
           It takes THREADS positions at a time with an online softmax: a thread scores one position,
           then sums one quad of the values of every PARTS-th. Per-query scalars travel in packs of 4.
   Splits  With `split`, params.splits workgroups take turns along the context and leave partial
           results for `merge.wgsl`. #}
# extends "kernel.wgsl"
# block kernel
# from "macros.wgsl" import buffer, reductions, spread with context
# include "step.wgsl"
# set quads = shape.head_dim // 4
# set queries = heads * rows if attend else 0
# set packs = (queries + 3) // 4
# set vectors = queries + (2 if store else 0)
const QUADS = {{ quads }}u;
const PAGE = {{ page_tokens }}u;
const QUERY_HEADS = {{ shape.heads }}u;
const KV_HEADS = {{ shape.kv_heads }}u;
const SHARING = QUERY_HEADS / KV_HEADS;
const HEADS = {{ heads }}u;
const ROWS = {{ rows }}u;
const QUERIES = {{ queries }}u;
const TURNED = {{ shape.turned }}u;
{{ buffer("qkv", "f32") }}
{{ buffer("gains", "f32") }}
{{ buffer("tables", "u32") }}
{{ buffer("cache", "vec2<u32>") }}

struct Work { row: u32, row_count: u32, head: u32, kv_head: u32, split: u32 }

var<workgroup> vectors: array<vec4<f32>, {{ vectors * quads }}>;  // the queries, then the key and the value
var<workgroup> squares: array<f32, {{ vectors * quads }}>;

fn page_at(work: Work, position: u32) -> u32 {
    let page = tables[entries[work.row].slot * params.table_length + position / PAGE];
    return ((work.kv_head - params.first_head) * params.pages + page) * 2u * PAGE * QUADS;
}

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
    let kv = QUERY_HEADS + work.kv_head + select(0u, KV_HEADS, vector > QUERIES);
    let start = (row * (QUERY_HEADS + 2u * KV_HEADS) + select(kv, work.head + vector % HEADS, is_query)) * 4u * QUADS;
    let gain = select(4u * QUADS, 0u, is_query);
    let at = indices(item % QUADS);
    let raw = vec4({% for i in "xyzw" %}qkv[start + at.{{ i }}], {% endfor %});
    squares[item] = dot(raw, raw);
    vectors[item] = select(vec4({% for i in "xyzw" %}turned(start, gain, row, at.{{ i }}), {% endfor %}), raw, vector > QUERIES);
# endcall
    workgroupBarrier();
}

// Norms the queries and the key, and stores the key and the value in `page`.
fn finish_vectors(page: u32, position: u32, stores: bool) {
# call spread(vectors * quads)
    let vector = item / QUADS;
    var sum = 0.0;
    for (var i = 0u; i < QUADS; i++) { sum += squares[vector * QUADS + i]; }
    let mean = sum / {{ shape.head_dim }}.0;
    if (vector < QUERIES) {
        vectors[item] *= {{ shape.head_dim ** -0.5 }}{% if shape.q_norm %} * inverseSqrt(mean + params.q_eps){% endif %};
    }
#   if store
    else if (stores) {
        let is_key = vector == QUERIES;
        let scale = {{ "select(1.0, inverseSqrt(mean + params.k_eps), is_key)" if shape.k_norm else "1.0" }};
        let at = select((PAGE + position % PAGE) * QUADS + item % QUADS, item % QUADS * PAGE + position % PAGE, is_key);
        cache[page + at] = join_halves(narrow_float16(vectors[item] * scale));
    }
#   endif
# endcall
}

# if attend
#   set unrolled = [unroll, threads // parts] | min
const PACKS = {{ packs }}u;
const PARTS = {{ parts }}u;
const LOWEST = -3e38;
{{ buffer("out", "vec4<f32>") }}
{{ reductions("pack", "vec4<f32>", ["sum", "max"]) }}
var<workgroup> weights: array<vec4<f32>, THREADS * PACKS>;
var<workgroup> value_rows: array<u32, THREADS>;

fn score(key: u32) -> array<vec4<f32>, PACKS> {
    var scores: array<vec4<f32>, PACKS>;
#   set batch = [2 * unroll, quads] | min
    for (var first = 0u; first < QUADS; first += {{ batch }}u) {
#   for i in range(batch)
        let k{{ i }} = cache[key + min(first + {{ i }}u, QUADS - 1u) * PAGE];
#   endfor
#   for i in range(batch)
        if (QUADS % {{ batch }}u == 0u || first + {{ i }}u < QUADS) {
            let k = widen_float16(k{{ i }});
#     for q in range(queries)
            scores[{{ q // 4 }}][{{ q % 4 }}] += dot(k, vectors[{{ q }}u * QUADS + first + {{ i }}u]);
#     endfor
        }
#   endfor
    }
    return scores;
}

fn attend(work: Work, first_position: u32) {
    let last = first_position + work.row_count - 1u;
    let part = thread / QUADS;
    var sums: array<vec4<f32>, QUERIES>;
#   for p in range(packs)
    let horizon{{ p }} = min(first_position + indices({{ p }}u) / HEADS, vec4(last));
    var top{{ p }} = vec4(LOWEST);
    var mass{{ p }} = vec4(0.0);
#   endfor

    for (var first = work.split * THREADS; first <= last; first += params.splits * THREADS) {
        // Threads past the end point at the last position with a weight of 0: later ones may hold NaN.
        let position = min(first + thread, last);
        let page = page_at(work, position);
        var scores: array<vec4<f32>, PACKS>;
        if (first + thread <= last) { scores = score(page + position % PAGE); }
#   for p in range(packs)
        let visible{{ p }} = vec4(first + thread) <= horizon{{ p }};
        let higher{{ p }} = max(top{{ p }}, max_pack(select(vec4(LOWEST), scores[{{ p }}], visible{{ p }})));
        let fade{{ p }} = exp(max(top{{ p }} - higher{{ p }}, vec4(-200.0)));
        let weight{{ p }} = select(vec4(0.0), exp(scores[{{ p }}] - higher{{ p }}), visible{{ p }});
        top{{ p }} = higher{{ p }};
        mass{{ p }} = mass{{ p }} * fade{{ p }} + weight{{ p }};
        weights[{{ p }}u * THREADS + thread] = weight{{ p }};
#   endfor
        value_rows[thread] = page + (PAGE + position % PAGE) * QUADS;
        workgroupBarrier();

#   for q in range(queries)
        sums[{{ q }}] *= fade{{ q // 4 }}[{{ q % 4 }}];
#   endfor
        let count = select(0u, min(THREADS, last + 1u - first), part < PARTS);
        for (var i = part; i < count; i += {{ unrolled }}u * PARTS) {
#   for u in range(unrolled)
            let v{{ u }} = cache[value_rows[i + {{ u }}u * PARTS] + thread % QUADS];
#   endfor
#   for u in range(unrolled)
            {
                let v = widen_float16(v{{ u }});
#     for q in range(queries)
#       if q % 4 == 0
                let weight{{ q }} = weights[{{ q // 4 }}u * THREADS + i + {{ u }}u * PARTS];
#       endif
                sums[{{ q }}] = fma(v, vec4(weight{{ q - q % 4 }}[{{ q % 4 }}]), sums[{{ q }}]);
#     endfor
            }
#   endfor
        }
    }

#   for p in range(packs)
    mass{{ p }} = sum_pack(mass{{ p }});
#   endfor
#   for q in range(queries)
    weights[thread] = sums[{{ q }}];
    workgroupBarrier();
    if (thread < QUADS && {{ q }}u / HEADS < work.row_count) {
        var sum = vec4(0.0);
        for (var i = 0u; i < PARTS; i++) { sum += weights[i * QUADS + thread]; }
        let head = (work.row + {{ q }}u / HEADS) * QUERY_HEADS + work.head + {{ q }}u % HEADS;
        let mass = mass{{ q // 4 }}[{{ q % 4 }}];
#     if split
        let start = (head * params.splits + work.split) * (QUADS + 1u);
        out[start + thread] = sum;
        if (thread == 0u) { out[start + QUADS] = vec4(top{{ q // 4 }}[{{ q % 4 }}], mass, 0.0, 0.0); }
#     else
        out[head * QUADS + thread] = sum / mass;
#     endif
    }
    workgroupBarrier();
#   endfor
}
# endif

fn run(group: u32) {
    // Late rows have the most to read, so they go first.
    let per_row = params.head_count * SHARING / HEADS * params.splits;
    let row = (params.groups - 1u - group) / per_row;
    let head = params.first_head * SHARING + group % per_row / params.splits * HEADS;
    let position = entries[row].position;
    let work = Work(row, min(entries[row].followers, ROWS), head, head / SHARING, group % params.splits);
    if (work.row_count == 0u || entries[row].rank % ROWS != 0u) { return; }

    let page = page_at(work, position);
    read_vectors(work);
    finish_vectors(page, position, position / THREADS % params.splits == work.split);
# if attend
#   if store
    storageBarrier();
#   endif
    workgroupBarrier();
    attend(work, position);
# endif
}
# endblock
