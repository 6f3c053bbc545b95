{# Where prepared activations lie: in workgroup memory if the product prepares them itself (`fused`),
   else in storage. A chunk has PARTS vectors. A GEMV's threads each take a chunk, so there the same
   part of all chunks lies together (`planar`); a GEMM reads one chunk at a time. #}
# from "macros.wgsl" import buffer with context
# set parts = 16 if rule == "float" else 4
# set element = "vec4<f32>" if rule == "float" else "vec4<u32>"
const PARTS = {{ parts }}u;
const PITCH = {{ coding.chunks + fused }}u;  // one spare keeps a chunk's parts in different banks

# if fused
var<workgroup> values: array<{{ element }}, PARTS * PITCH>;
#   if rule != "float"
var<workgroup> steps: array<vec2<i32>, PARTS * PITCH>;
#   endif
# else
{{ buffer("values", element) }}
{{ buffer("steps", "vec2<i32>") }}
{{ buffer("factors", "f32") }}
# endif

fn place(token: u32, chunk: u32, part: u32) -> u32 {
    return token * PARTS * PITCH + {{ "part * PITCH + chunk" if planar else "chunk * PARTS + part" }};
}
