{# Gated DeltaNet, as `plan.DeltaNet` defines it. A workgroup takes one value head through one segment.

   State   [head, state] of S as [QUADS, column], then this head's own copy of the last three inputs
           of q, k and v, so that no two workgroups share anything.
   Tiling  A thread keeps one column of S in registers, which makes the recurrence free of barriers.
           What comes before and after it is done by all threads, for CHUNK tokens at a time. #}
# extends "kernel.wgsl"
# block kernel
# from "macros.wgsl" import buffer, spread with context
# include "step.wgsl"
# set quads = threads // 4
# set history_rounds = (9 * quads + threads - 1) // threads
const QUADS = THREADS / 4u;
const CHUNK = {{ chunk }}u;
const KEY_HEADS = {{ key_heads }}u;
const VALUE_HEADS = {{ value_heads }}u;
const CHANNEL_QUADS = (2u * KEY_HEADS + VALUE_HEADS) * QUADS;
const ROW_QUADS = CHANNEL_QUADS + VALUE_HEADS * QUADS;
const HISTORY = THREADS * QUADS;  // where it starts in a state
const STATE_QUADS = HISTORY + 9u * QUADS;
{{ buffer("qkvz", "vec4<f32>") }}
{{ buffer("rates", "f32") }}
{{ buffer("taps", "vec4<f32>") }}
{{ buffer("scalars", "f32") }}  // the norm's gain, then the decays, then their biases
{{ buffer("states", "vec4<f32>") }}
{{ buffer("out", "f32") }}

struct Work { row: u32, count: u32, head: u32, before: u32, empty: bool }

var<workgroup> directions: array<vec4<f32>, 2u * CHUNK * QUADS>;  // [token, q or k]
var<workgroup> lengths: array<f32, 2u * CHUNK>;                   // their inverses
var<workgroup> values: array<f32, CHUNK * THREADS>;               // and then the results
var<workgroup> gates: array<vec2<f32>, CHUNK>;                    // what is kept, and the strength
var<workgroup> norms: array<f32, CHUNK>;

// `part` counts the quads of this head's q, k and v in turn.
fn channel(work: Work, part: u32) -> u32 {
    let key_head = work.head / {{ run }}u % KEY_HEADS;
    return (part / QUADS * KEY_HEADS + select(key_head, work.head, part >= 2u * QUADS)) * QUADS + part % QUADS;
}

// The convolution's input, at a time that is 3 for the segment's first token.
fn input_at(work: Work, time: u32, part: u32) -> vec4<f32> {
    if (time >= 3u) { return qkvz[(work.row + time - 3u) * ROW_QUADS + channel(work, part)]; }
    return select(states[work.before + HISTORY + time * 3u * QUADS + part], vec4(0.0), work.empty);
}

fn stage(work: Work, first: u32) {
# call spread(3 * quads * chunk)
    let token = item / (3u * QUADS);
    let part = item % (3u * QUADS);
    let time = min(first + token, work.count - 1u);
    var sum = vec4(0.0);
#   for tap in range(4)
    sum += input_at(work, time + {{ tap }}u, part) * taps[{{ tap }}u * CHANNEL_QUADS + channel(work, part)];
#   endfor
    sum *= sigmoid(sum);
    if (part < 2u * QUADS) {
        directions[token * 2u * QUADS + part] = sum;
    } else {
#   for i in range(4)
        values[token * THREADS + part % QUADS * 4u + {{ i }}u] = sum[{{ i }}];
#   endfor
    }
# endcall
    if (thread < CHUNK) {
        let at = (work.row + min(first + thread, work.count - 1u)) * 2u * VALUE_HEADS + work.head;
        let alpha = rates[at] + scalars[THREADS + VALUE_HEADS + work.head];
        let softplus = max(alpha, 0.0) + log(1.0 + exp(-abs(alpha)));
        let kept = exp(scalars[THREADS + work.head] * softplus);
        gates[thread] = vec2(kept, sigmoid(vec4(rates[at + VALUE_HEADS])).x);
    }
    workgroupBarrier();
    if (thread < 2u * CHUNK) {
        var squares = vec4(0.0);
        for (var i = 0u; i < QUADS; i++) {
            let v = directions[thread * QUADS + (i + thread) % QUADS];
            squares += v * v;
        }
        lengths[thread] = inverseSqrt(sum4(squares) + {{ unit_eps }});
    }
    workgroupBarrier();
}

fn finish(work: Work, first: u32) {
# for t in range(chunk)
    let row{{ t }} = work.row + min(first + {{ t }}u, work.count - 1u);
    let z{{ t }} = qkvz[row{{ t }} * ROW_QUADS + CHANNEL_QUADS + work.head * QUADS + thread / 4u][thread % 4u];
# endfor
    let gain = scalars[thread];
    workgroupBarrier();
    if (thread < CHUNK) {
        var squares = vec4(0.0);
        for (var i = 0u; i < QUADS; i++) {
            let at = thread * THREADS + indices((i + thread) % QUADS);
            let v = vec4(values[at.x], values[at.y], values[at.z], values[at.w]);
            squares += v * v;
        }
        norms[thread] = inverseSqrt(sum4(squares) / f32(THREADS) + params.eps);
    }
    workgroupBarrier();
# for t in range(chunk)
    if (first + {{ t }}u < work.count) {
        let normed = values[{{ t }}u * THREADS + thread] * norms[{{ t }}] * gain;
        out[(row{{ t }} * VALUE_HEADS + work.head) * THREADS + thread] = normed * z{{ t }} * sigmoid(vec4(z{{ t }})).x;
    }
# endfor
    workgroupBarrier();
}

fn run(group: u32) {
    if (entries[group / params.head_count].segment_row < 0) { return; }
    let row = u32(entries[group / params.head_count].segment_row);
    let own = group % params.head_count;
    let start = own * (arrayLength(&states) / params.head_count);
    let before = start + u32(max(entries[row].state_in, 0)) * STATE_QUADS;
    let after = start + entries[row].state_out * STATE_QUADS;
    let work = Work(row, entries[row].followers, params.first_head + own, before, entries[row].state_in < 0);
# for i in range(quads)
    var s{{ i }} = vec4(0.0);
# endfor
    if (!work.empty) {
# for i in range(quads)
        s{{ i }} = states[before + {{ i }}u * THREADS + thread];
# endfor
    }
# for r in range(history_rounds)
    let item{{ r }} = min({{ r }}u * THREADS + thread, 9u * QUADS - 1u);
    let history{{ r }} = input_at(work, work.count + item{{ r }} / (3u * QUADS), item{{ r }} % (3u * QUADS));
# endfor

    for (var first = 0u; first < work.count; first += CHUNK) {
        stage(work, first);
        for (var token = 0u; token < min(CHUNK, work.count - first); token++) {
            let q = 2u * token * QUADS;
            let k = q + QUADS;
            let kept = gates[token].x;
            var recalled = vec4(0.0);
# for i in range(quads)
            recalled = fma(directions[k + {{ i }}u], s{{ i }}, recalled);
# endfor
            let unit = lengths[2u * token + 1u];
            let change = gates[token].y * (values[token * THREADS + thread] - kept * unit * sum4(recalled));
            var result = vec4(0.0);
# for i in range(quads)
            s{{ i }} = fma(directions[k + {{ i }}u], vec4(unit * change), s{{ i }} * kept);
            result = fma(directions[q + {{ i }}u], s{{ i }}, result);
# endfor
            values[token * THREADS + thread] = sum4(result) * lengths[2u * token] * {{ threads ** -0.5 }};
        }
        finish(work, first);
    }

# for i in range(quads)
    states[after + {{ i }}u * THREADS + thread] = s{{ i }};
# endfor
    storageBarrier();
# for r in range(history_rounds)
    if ({{ r }}u * THREADS + thread < 9u * QUADS) { states[after + HISTORY + item{{ r }}] = history{{ r }}; }
# endfor
}
# endblock
