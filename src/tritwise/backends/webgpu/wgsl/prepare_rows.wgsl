{# Prepares each row of x into storage, `shares` workgroups to a row. #}
# extends "kernel.wgsl"
# block kernel
# include "prepared.wgsl"
# include "prepare.wgsl"

fn run(group: u32) {
    let token = group / {{ shares }}u;
    let share = group % {{ shares }}u;
    let factor = prepare(token, share);
    if (thread == 0u && share == 0u) { factors[token] = factor; }
}
# endblock
