{# The first pass of sampling: a workgroup turns one block of one row's logits into keys and a summary. #}
# extends "kernel.wgsl"
# block kernel
# from "macros.wgsl" import buffer, reductions with context
# include "scores.wgsl"
# set held = block_quads // threads
{{ buffer("masks", "u32") }}
{{ reductions("tops", "vec2<u32>", ["max"]) }}
{{ reductions("masses", "vec2<f32>", ["sum"]) }}

// Set 2 * output is `seen`, and the next is `allowed`.
fn members(index: u32, quad: u32) -> vec4<bool> {
    let word = masks[index * params.mask_words + min(quad / 8u, params.mask_words - 1u)];
    return ((vec4(word) >> (indices(quad) % 32u)) & vec4(1u)) != vec4(0u);
}

fn adjusted(v: vec4<f32>, output: u32, quad: u32) -> vec4<u32> {
    let draw = entries[output].draw;
    var key = to_keys(v);
    if (draw.penalty != 1.0) {
        var repeated = indices(quad) == vec4(token_of(entries[output].output_row));
        if (draw.has_seen != 0u) { repeated |= members(2u * output, quad); }
        key = select(key, to_keys(select(v * draw.penalty, v / draw.penalty, v > vec4(0.0))), repeated);
    }
    var kept = logits_inside(quad);
    if (draw.has_allowed != 0u) { kept &= members(2u * output + 1u, quad); }
    return select(vec4(0u), key, kept);
}

fn run(group: u32) {
    let output = group / BLOCKS;
    var tops = vec2(0u);
# for i in range(held)
    let quad{{ i }} = group % BLOCKS * BLOCK_QUADS + {{ i }}u * THREADS + thread;
    let v{{ i }} = logits_peek(logits_row(output), quad{{ i }});
    let key{{ i }} = adjusted(v{{ i }}, output, quad{{ i }});
    let raw{{ i }} = select(vec4(0u), to_keys(v{{ i }}), logits_inside(quad{{ i }}));
    keys[output * BLOCKS * BLOCK_QUADS + quad{{ i }}] = key{{ i }};
    tops = max(tops, vec2(max4(key{{ i }}), max4(raw{{ i }})));
# endfor
    tops = max_tops(tops);

    var masses = vec2(0.0);
# for i in range(held)
    masses.x += sum4(weights(key{{ i }}, tops.x, entries[output].draw.temperature));
    masses.y += sum4(weights(raw{{ i }}, tops.y, 1.0));
# endfor
    masses = sum_masses(masses);
    if (thread == 0u) { summaries[group] = Summary(tops.x, masses.x, tops.y, masses.y); }
}
# endblock
