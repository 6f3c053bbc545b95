{# The second pass of sampling: a workgroup draws one row's token, as `reference/sampling.py` defines it.

   Every filter comes down to a floor on the keys, and each pass visits only the blocks whose top reaches
   the floor so far. Top-k and top-p find theirs by narrowing a histogram, of counts or of weights in
   units of 2^-31 of the total; integers add up the same in any order. #}
# extends "kernel.wgsl"
# block kernel
# from "macros.wgsl" import buffer, reductions with context
# include "scores.wgsl"
const BINS = 256u;
const WHOLE = 2147483648.0;

struct Drawn { token: i32, log_probability: f32 }
{{ buffer("results", "Drawn") }}
{{ reductions("tops", "vec2<u32>", ["max"]) }}
{{ reductions("masses", "vec2<f32>", ["sum"]) }}

var<workgroup> live: array<u32, BLOCKS>;
var<workgroup> live_count: atomic<u32>;
var<workgroup> histogram: array<atomic<u32>, BINS>;
var<workgroup> sixteens: array<atomic<u32>, BINS / 16u>;  // sums of 16 bins each
var<workgroup> found: vec2<u32>;

var<private> output: u32;
var<private> top: u32;
var<private> temperature: f32;
var<private> unit_weight: f32;

// Lists the blocks that have a key of `least` or more, and returns how many quads they have.
fn gather(least: u32) -> u32 {
    workgroupBarrier();
    if (thread == 0u) { atomicStore(&live_count, 0u); }
    workgroupBarrier();
    for (var block = thread; block < BLOCKS; block += THREADS) {
        if (summaries[output * BLOCKS + block].top >= least) { live[atomicAdd(&live_count, 1u)] = block; }
    }
    workgroupBarrier();
    if (thread == 0u) { found.x = atomicLoad(&live_count); }
    return workgroupUniformLoad(&found).x * BLOCK_QUADS;
}

{# Runs the caller's body on each `key` vector and its `quad` among the first `count` live quads. #}
# macro each_live(count)
    for (var first = thread; first < {{ count }}; first += {{ ahead }}u * THREADS) {
#   for a in range(ahead)
        let item{{ a }} = min(first + {{ a }}u * THREADS, {{ count }} - 1u);
        let quad{{ a }} = live[item{{ a }} / BLOCK_QUADS] * BLOCK_QUADS + item{{ a }} % BLOCK_QUADS;
        let key{{ a }} = keys[output * BLOCKS * BLOCK_QUADS + quad{{ a }}];
#   endfor
#   for a in range(ahead)
        if (first + {{ a }}u * THREADS < {{ count }}) {
            let key = key{{ a }};
            let quad = quad{{ a }};
            {{ caller() }}
        }
#   endfor
    }
# endmacro

const BLOCK_TOPS = 0u;  // what a histogram counts
const TOKENS = 1u;
const WEIGHTS = 2u;

fn tally(key: vec4<u32>, amounts: vec4<u32>, low: u32, high: u32, shift: u32) {
# for i in "xyzw"
    if (key.{{ i }} >= low && key.{{ i }} <= high) {
        atomicAdd(&histogram[(key.{{ i }} - low) >> shift], amounts.{{ i }});
    }
# endfor
}

// The largest key from `least` up at which what lies at or above it reaches `wanted`, else `least`.
// With a `share`, what is wanted is that share of everything from `least` up.
fn threshold(counted: u32, least: u32, wanted: u32, share: f32) -> u32 {
    var low = least;
    var high = top;
    var needed = wanted;
    var quads = 0u;
    if (counted != BLOCK_TOPS) { quads = gather(least); }
    while (low < high) {
        let shift = max(firstLeadingBit(high - low), 7u) - 7u;
        for (var bin = thread; bin < BINS; bin += THREADS) { atomicStore(&histogram[bin], 0u); }
        if (thread < BINS / 16u) { atomicStore(&sixteens[thread], 0u); }
        workgroupBarrier();
        if (counted == BLOCK_TOPS) {
            for (var block = thread; block < BLOCKS; block += THREADS) {
                tally(vec4(summaries[output * BLOCKS + block].top, 0u, 0u, 0u), vec4(1u), low, high, shift);
            }
        }
# call each_live("quads")
            var amounts = vec4(1u);
            if (counted == WEIGHTS) {
                amounts = vec4<u32>(weights(key, top, temperature) * unit_weight + 0.5);
            }
            tally(key, amounts, low, high, shift);
# endcall
        workgroupBarrier();
        for (var bin = thread; bin < BINS; bin += THREADS) {
            atomicAdd(&sixteens[bin / 16u], atomicLoad(&histogram[bin]));
        }
        workgroupBarrier();
        if (thread == 0u) {
            if (needed == 0u) {
                var total = 0u;
                for (var i = 0u; i < BINS / 16u; i++) { total += atomicLoad(&sixteens[i]); }
                needed = max(u32(ceil(share * f32(total))), 1u);
            }
            var run = BINS / 16u - 1u;
            for (; run > 0u && atomicLoad(&sixteens[run]) < needed; run--) {
                needed -= atomicLoad(&sixteens[run]);
            }
            var bin = 16u * run + 15u;
            for (; bin > 16u * run && atomicLoad(&histogram[bin]) < needed; bin--) {
                needed -= atomicLoad(&histogram[bin]);
            }
            found = vec2(bin, needed);
        }
        let chosen = workgroupUniformLoad(&found);
        needed = chosen.y;
        low += chosen.x << shift;
        high = low + min(high - low, (1u << shift) - 1u);
    }
    return low;
}

fn mix_bits(bits: vec4<u32>) -> vec4<u32> {
    let once = (bits ^ (bits >> vec4(16u))) * 0x85ebca6bu;
    let twice = (once ^ (once >> vec4(13u))) * 0xc2b2ae35u;
    return twice ^ (twice >> vec4(16u));
}

// WGSL has no log1p, so small uniforms take its series, and the others are complemented as integers.
fn gumbel(key: u32, tokens: vec4<u32>) -> vec4<f32> {
    let bits = mix_bits(mix_bits(tokens) + key);
    let u = (vec4<f32>(bits) + 0.5) / 4294967296.0;
    let series = u * (1.0 + u * (1.0 / 2 + u * (1.0 / 3 + u * (1.0 / 4 + u * (1.0 / 5 + u / 6.0)))));
    return -log(select(-log((vec4<f32>(~bits) + 0.5) / 4294967296.0), series, u < vec4(0.0625)));
}

fn floor_of(draw: Draw, mass: f32) -> u32 {
    var least = NEGATIVE_INFINITY_KEY;
    let limited = draw.top_k > 0u && draw.top_k < params.logits_lengths.w;
    if (limited) {
        // The k-th highest block top is a floor, as each block has a token that high.
        for (var counted = select(TOKENS, BLOCK_TOPS, draw.top_k <= BLOCKS); counted <= TOKENS; counted++) {
            least = threshold(counted, least, draw.top_k, 0.0);
        }
    }
    if (draw.top_p < 1.0) {
        unit_weight = WHOLE / mass;
        var wanted = 0u;
        if (!limited) {
            // Tokens this light hold less than 1 - top_p even if all of them were.
            least = key_of_weight(0.5 * (1.0 - draw.top_p) * mass / f32(params.logits_lengths.w));
            wanted = max(u32(ceil(draw.top_p * WHOLE)), 1u);
        }
        least = threshold(WEIGHTS, least, wanted, draw.top_p);
    }
    if (draw.min_p > 0.0) { least = max(least, key_of_weight(draw.min_p)); }
    return least;
}

fn key_of_weight(weight: f32) -> u32 {
    return min(to_keys(from_keys(vec4(top)) + temperature * log(weight)).x, top);
}

fn better(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return select(a, b, b.x > a.x || (b.x == a.x && b.y > a.y));
}

fn run(group: u32) {
    output = group;
    let draw = entries[output].draw;
    temperature = draw.temperature;
    var tops = vec2(0u);
    for (var block = thread; block < BLOCKS; block += THREADS) {
        let summary = summaries[output * BLOCKS + block];
        tops = max(tops, vec2(summary.top, summary.raw_top));
    }
    tops = max_tops(tops);
    if (thread == 0u) { found = tops; }
    tops = workgroupUniformLoad(&found);
    top = tops.x;

    var masses = vec2(0.0);
    for (var block = thread; block < BLOCKS; block += THREADS) {
        let summary = summaries[output * BLOCKS + block];
        masses.x += summary.mass * weights(vec4(summary.top), top, temperature).x;
        masses.y += summary.raw_mass * weights(vec4(summary.raw_top), tops.y, 1.0).x;
    }
    masses = sum_masses(masses);

    let broken = tops.y >= INFINITY_KEY;
    let random = temperature > 0.0 && !broken && top > NEGATIVE_INFINITY_KEY;
    var least = top;
    if (random) { least = floor_of(draw, masses.x); }

    // The best noisy score, and the complement of its token, so that ties go to the first.
    var best = vec2(0u);
    let quads = gather(least);
# call each_live("quads")
        if (max4(key) >= least) {
            var score = key;
            if (random) { score = to_keys(scaled(key, top, temperature) + gumbel(draw.key, indices(quad))); }
#   for i in range(4)
            if (key[{{ i }}] >= least) { best = better(best, vec2(score[{{ i }}], ~(4u * quad + {{ i }}u))); }
#   endfor
        }
# endcall
    let winning = max_tops(best).x;
    let token = ~max_tops(select(vec2(0u), best, best.x == winning)).y;

    if (thread == 0u) {
        let logit = logits_peek(logits_row(output), token / 4u)[token % 4u];
        let drawn = select(i32(token), -1, broken);
        results[output] = Drawn(drawn, logit - from_keys(vec4(tops.y)).x - log(masses.y));
        sampled[entries[entries[output].output_row].slot] = drawn;
    }
}
# endblock
