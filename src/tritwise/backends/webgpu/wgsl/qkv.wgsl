{# The input of attention: each row has the query, key and value heads, then any gates. #}
# from "macros.wgsl" import buffer with context
const QUADS = {{ shape.head_dim // 4 }}u;
const QUERY_HEADS = {{ shape.heads }}u;
const KV_HEADS = {{ shape.kv_heads }}u;
const ROW_HEADS = {{ 2 if shape.gated else 1 }}u * QUERY_HEADS + 2u * KV_HEADS;
{{ buffer("qkv", "f32") }}

// What multiplies a quad of the result. `head` counts through all rows.
fn gate_of(head: u32, quad: u32) -> vec4<f32> {
# if shape.gated
    let own = (head / QUERY_HEADS + 1u) * ROW_HEADS - QUERY_HEADS + head % QUERY_HEADS;
    let at = indices(own * QUADS + quad);
    return sigmoid(vec4(qkv[at.x], qkv[at.y], qkv[at.z], qkv[at.w]));
# else
    return vec4(1.0);
# endif
}
