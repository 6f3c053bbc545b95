{# out = H(x * gain) * after, where either factor may be absent. A workgroup takes one segment of a row. #}
# extends "kernel.wgsl"
# block kernel
# include "reading.wgsl"
# include "hadamard.wgsl"
const SEGMENT = {{ rotation.segment // 4 }}u;

fn run(group: u32) {
    let quads = params.x_lengths.w / 4u;
    let segments = (quads - 1u) / SEGMENT + 1u;
    let first = group % segments * SEGMENT;
    let count = min(SEGMENT, quads - first);
    _ = rotate(x_row(group / segments), first, count);
    for (var quad = thread; quad < count; quad += THREADS) {
        var v = rotated[rotated_at(quad)];
# if "after" in bindings
        v *= after_peek(params.after_start, first + quad);
# endif
        out_store(out_row(group / segments), first + quad, v);
    }
}
# endblock
