{# What the two passes of sampling share. The first, `survey.wgsl`, turns a row of logits into keys:
   unsigned integers in the order of the logits after the penalty, and 0 for a token that is ruled out. #}
# from "macros.wgsl" import buffer with context
# include "step.wgsl"
const BLOCK_QUADS = {{ block_quads }}u;
const BLOCKS = {{ blocks }}u;

// About a block of tokens: the largest key, the weight relative to it, and the same for the raw logits.
struct Summary { top: u32, mass: f32, raw_top: u32, raw_mass: f32 }
{{ buffer("keys", "vec4<u32>") }}
{{ buffer("summaries", "Summary") }}

const INFINITY_KEY = 0xff800000u;
const NEGATIVE_INFINITY_KEY = 0x007fffffu;

fn to_keys(v: vec4<f32>) -> vec4<u32> {
    let size = magnitudes(v);
    let negative = (bitcast<vec4<i32>>(v) < vec4(0)) & (size != vec4(0u)) & (size <= vec4(INFINITY_BITS));
    return select(0x80000000u + size, 0x7fffffffu - size, negative);
}

fn from_keys(key: vec4<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(select(~key, key - 0x80000000u, key >= vec4(0x80000000u)));
}

fn scaled(key: vec4<u32>, top: u32, temperature: f32) -> vec4<f32> {
    return (from_keys(key) - from_keys(vec4(top))) / max(temperature, 1e-30);
}

fn weights(key: vec4<u32>, top: u32, temperature: f32) -> vec4<f32> {
    return select(vec4(0.0), exp(scaled(key, top, temperature)), key > vec4(NEGATIVE_INFINITY_KEY));
}
