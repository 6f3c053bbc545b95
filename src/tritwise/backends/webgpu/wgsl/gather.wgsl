{# out[i] = a row of x, or of a packed table: that of row i's token where `sampled` is bound, else output i's.

   A table may be one shard, whose rows start at params.first. A thread moves one quad. #}
# extends "kernel.wgsl"
# block kernel
# include "step.wgsl"
# if coding
#   include "packed.wgsl"
# endif

fn run(group: u32) {
    let row = group / params.groups_per_row;
    let quad = group % params.groups_per_row * THREADS + thread;
    let source = {{ "token_of(row)" if "sampled" in bindings else "entries[row].output_row" }} - params.first;
    if (source < params.count) {
# if coding
        var rows = transpose(packed_block(source / 4u, quad));
        out_store(out_row(row), quad, rows[source % 4u]);
# else
        out_store(out_row(row), quad, x_peek(x_row(source), quad));
# endif
    }
}
# endblock
