{# out = x, for views of one shape. A thread moves one quad. #}
# extends "kernel.wgsl"
# block kernel
fn run(group: u32) {
    let quads = (params.x_lengths.w + 3u) / 4u;
    let row = (group * THREADS + thread) / quads;
    let quad = (group * THREADS + thread) % quads;
    if (row < params.rows) { out_store(out_row(row), quad, x_peek(x_row(row), quad)); }
}
# endblock
