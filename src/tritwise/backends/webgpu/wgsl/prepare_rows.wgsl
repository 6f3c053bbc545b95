{# Prepares each row of x into storage, a workgroup to a row. #}
# extends "kernel.wgsl"
# block kernel
# include "prepared.wgsl"
# include "prepare.wgsl"

fn run(group: u32) {
    let factor = prepare(group);
    if (thread == 0u) { factors[group] = factor; }
}
# endblock
