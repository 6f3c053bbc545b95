{# A quantised matrix as `matrix.py` lays it out: every vec4 holds one word, or one scale, of four rows.

   A chunk is 64 columns, and a unit 16. Integer kernels take a unit as four fields, each of which has
   four codes of a row as bytes; `prepare.wgsl` stores activations in the same order. #}
# from "macros.wgsl" import buffer with context
# set stored = "vec4<f32>" if coding.wide_scales else "vec2<u32>"
const BITS = {{ coding.bits }}u;
const PLANES = 2u * BITS;
const GROUP_SIZE = {{ coding.group_size }}u;
const GROUPS = {{ coding.groups }}u;
const CHUNKS = {{ coding.chunks }}u;
const RUN = {{ coding.run }}u;
const ZERO = {{ coding.zero }}.0;
const STRIDE = {{ 2 if coding.bits == 1 else 1 }}.0;
const FIELD_ZERO = {{ coding.zero - 128 if coding.bits == 8 else coding.zero }};

struct Group {
    scale: {{ stored }},
# if coding.minimums
    minimum: {{ stored }},
# endif
}
{{ buffer("codes", "vec4<u32>") }}
{{ buffer("scales", "Group") }}

fn plane_of(column: u32) -> u32 { return column % 64u * BITS / 32u; }

fn word_at(quad: u32, chunk: u32, plane: u32) -> vec4<u32> {
    return codes[(quad * CHUNKS + chunk / RUN * RUN) * PLANES + chunk % RUN + plane * RUN];
}

fn group_at(quad: u32, column: u32) -> Group {
    return scales[quad * GROUPS + min(column / GROUP_SIZE, GROUPS - 1u)];
}

fn widen(stored: {{ stored }}) -> vec4<f32> {
    return {{ "stored" if coding.wide_scales else "widen_float16(stored)" }};
}

// Field i of a unit, from the word at plane_of(16 * unit + 4 * i). Its bytes are level + FIELD_ZERO.
fn field(word: vec4<u32>, unit: u32, i: u32) -> vec4<u32> {
# if coding.bits == 1 and coding.paired
    let bit = 4u * (unit % 2u) + i;
    return select(word >> vec4(max(bit, 1u) - 1u), word << vec4(1u), bit == 0u) & vec4(0x02020202u);
# elif coding.bits == 1
    let own = (word >> vec4(16u * (unit % 2u))) & vec4(0xffffu);
    return (((own | (own << vec4(12u))) >> vec4(i)) & vec4(0x01010101u)) * 2u;
# elif coding.bits == 8
    return word ^ vec4(0x80808080u);
# else
    return (word >> vec4(i * BITS % 8u)) & vec4(0x01010101u * ((1u << BITS) - 1u));
# endif
}

fn dot_rows(rows: vec4<u32>, x: u32) -> vec4<i32> {
    return vec4({% for i in "xyzw" %}dot4I8Packed(rows.{{ i }}, x), {% endfor %});
}

// The weights of four rows in the four columns of `column_quad`, one vector to a column.
fn packed_block(quad: u32, column_quad: u32) -> mat4x4<f32> {
    let column = 4u * min(column_quad, 16u * CHUNKS - 1u);
    let word = word_at(quad, column / 64u, plane_of(column)) >> vec4(column * BITS % 32u);
    let group = group_at(quad, column);
    let scale = widen(group.scale);
    let offset = {{ "-widen(group.minimum)" if coding.minimums else "vec4(0.0)" }};
# for i in range(4)
    let code{{ i }} = vec4<f32>((word >> vec4({{ i }}u * BITS)) & vec4((1u << BITS) - 1u));
# endfor
    return mat4x4({% for i in range(4) %}fma(code{{ i }} * STRIDE - ZERO, scale, offset), {% endfor %});
}
