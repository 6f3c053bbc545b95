// 16-bit floats, two to a word, without shader-f16. Narrowing rounds to nearest even and overflows to
// infinity; WGSL's pack2x16float promises neither.

fn join_halves(bits: vec4<u32>) -> vec2<u32> { return bits.xz | (bits.yw << vec2(16u)); }

fn widen_float16(words: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn widen_bfloat16(words: vec2<u32>) -> vec4<f32> {
    let low = words << vec2(16u);
    let high = words & vec2(0xffff0000u);
    return bitcast<vec4<f32>>(vec4(low.x, high.x, low.y, high.y));
}

fn round_off(bits: vec4<u32>, dropped: u32) -> vec4<u32> {
    let odd = (bits >> vec4(dropped)) & vec4(1u);
    return (bits + odd + (1u << (dropped - 1u)) - 1u) >> vec4(dropped);
}

fn narrow_float16(v: vec4<f32>) -> vec4<u32> {
    let size = magnitudes(v);
    let normal = min(round_off(size - 0x38000000u, 13u), vec4(0x7c00u));
    let small = vec4<u32>(round(min(abs(v), vec4(1.0)) * 16777216.0));
    let finite = select(normal, small, size < vec4(0x38800000u));
    let negative = (bitcast<vec4<u32>>(v) >> vec4(16u)) & vec4(0x8000u);
    return negative | select(finite, vec4(0x7e00u), size > vec4(INFINITY_BITS));
}

fn narrow_bfloat16(v: vec4<f32>) -> vec4<u32> {
    return select(round_off(bitcast<vec4<u32>>(v), 16u), vec4(0x7fc0u), magnitudes(v) > vec4(INFINITY_BITS));
}
