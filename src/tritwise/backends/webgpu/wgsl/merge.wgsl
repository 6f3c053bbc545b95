{# Joins the partial results of split attention: for each split, QUADS sums and then (top, mass).

   A workgroup takes one head of one row. Its threads each take a quad of every PARTS-th split. #}
# extends "kernel.wgsl"
# block kernel
# from "macros.wgsl" import buffer, reductions with context
# include "qkv.wgsl"
const PARTS = THREADS / QUADS;
{{ buffer("partials", "vec4<f32>") }}
{{ buffer("out", "vec4<f32>") }}
{{ reductions("splits", "f32", ["sum", "max"]) }}
var<workgroup> fades: array<f32, THREADS>;
var<workgroup> sums: array<vec4<f32>, THREADS>;

fn start_of(head: u32, split: u32) -> u32 { return (head * params.splits + split) * (QUADS + 1u); }

fn run(group: u32) {
    let own = partials[start_of(group, min(thread, params.splits - 1u)) + QUADS];
    fades[thread] = exp(max(own.x - max_splits(own.x), -200.0));
    let mass = sum_splits(select(0.0, own.y * fades[thread], thread < params.splits));

    var sum = vec4(0.0);
    for (var split = thread / QUADS; split < params.splits; split += PARTS) {
        sum += partials[start_of(group, split) + thread % QUADS] * fades[split];
    }
    sums[thread] = sum;
    workgroupBarrier();
    if (thread < QUADS) {
        for (var part = 1u; part < PARTS; part++) { sum += sums[part * QUADS + thread]; }
        out[group * QUADS + thread] = sum / mass * gate_of(group, thread);
    }
}
# endblock
