{# Few tokens on packed weights. A thread takes one chunk of four rows at a time, `batch` of them in a
   turn, and keeps the loads of `ahead` chunks in flight. With one token, the workgroup prepares it while
   the first of them arrive.

   Overflow  An integer sum covers 16 products of at most 255 * 127, which is less than 2^22. #}
# extends "gemv.wgsl"

# block declarations
# include "packed.wgsl"
# include "prepared.wgsl"
# if fused
#   include "prepare.wgsl"
# endif
# set units = 4 // coding.spans

struct Chunk {
    words: array<vec4<u32>, PLANES>,
    groups: array<Group, {{ coding.spans }}>,
}

fn chunk_at(quad: u32, index: u32) -> Chunk {
    let column = 64u * index;
    return Chunk(
        array({% for plane in range(2 * coding.bits) %}word_at(quad, index, {{ plane }}u), {% endfor %}),
        array({% for s in range(coding.spans) %}group_at(quad, column + {{ 16 * units * s }}u), {% endfor %}),
    );
}

# if rule == "float"
// A code's level over STRIDE, with no conversion: one AND keeps the code in the mantissa of the power of
// two for which it counts in ones. Bit 0 of the mantissa is left for the half that 1-bit levels need.
// The exponent's ones come from the host, or compilers turn that AND into an AND and an OR.
fn level(word: vec4<u32>, bit: u32) -> vec4<f32> {
    let moved = select(word << vec4(1u), word >> vec4(15u), bit >= 16u) | vec4(params.exponent_bits);
    let low = bit % 16u + 1u;
    let power = (150u - low) << 23u;
    let mask = power | (((1u << BITS) - 1u) << low);
    return bitcast<vec4<f32>>(moved & vec4(mask)) - (bitcast<f32>(power) + ZERO / STRIDE);
}
# else
#   set lazy = coding.bits == 2 or (coding.bits == 1 and coding.paired)
#   if lazy
// Shifts are the scarcest instructions here. So odd fields stay where they are, at 2^BITS times their
// value, and the dot products of even fields are raised to match.
const RAISE = 1 << BITS;
const GAIN = RAISE / i32(STRIDE);

fn operand(word: vec4<u32>, unit: u32, i: u32) -> vec4<u32> {
    let shift = 4u * unit * BITS % 8u + i / 2u * 2u * BITS;
    return (word >> vec4(shift)) & vec4((0x01010101u * ((1u << BITS) - 1u)) << (i % 2u * BITS));
}
#   else
const RAISE = 1;
const GAIN = 1;

fn operand(word: vec4<u32>, unit: u32, i: u32) -> vec4<u32> { return field(word, unit, i); }
#   endif

// GAIN times the sum of level * activation over a unit. Conversion is by way of the bits of 1.5 * 2^23.
fn unit_sum(w: array<vec4<u32>, 4>, x: vec4<u32>, x_sum: i32) -> vec4<f32> {
    let low = dot_rows(w[0], x.x) * RAISE + dot_rows(w[1], x.y);
    let high = dot_rows(w[2], x.z) * RAISE + dot_rows(w[3], x.w);
    return bitcast<vec4<f32>>(low + high + (0x4b400000 - GAIN * FIELD_ZERO * x_sum)) - 12582912.0;
}
# endif

fn multiply(chunk: Chunk, index: u32, tokens: array<u32, TILE_ROWS>) {
# for s in range(coding.spans)
  {
    let scale = widen(chunk.groups[{{ s }}].scale) {{ "* STRIDE" if rule == "float" else "/ f32(GAIN)" }};
#   if coding.minimums
    let offset = -widen(chunk.groups[{{ s }}].minimum);
#   endif
#   for t in range(tokens)
    var part{{ t }} = vec4(0.0);
    var total{{ t }} = 0.0;
#   endfor
#   if rule == "float"
#     for quad in range(4 * units * s, 4 * units * (s + 1))
    {
#       for t in range(tokens)
        let x{{ t }} = values[place(tokens[{{ t }}], index, {{ quad }}u)];
#       endfor
#       for i in range(4)
#         set bit = (4 * quad + i) * coding.bits
        let level{{ i }} = level(chunk.words[{{ bit // 32 }}], {{ bit % 32 }}u);
        let w{{ i }} = {{ "fma(level%d, scale, offset)" % i if coding.minimums else "level%d" % i }};
#         for t in range(tokens)
        part{{ t }} = fma(w{{ i }}, vec4(x{{ t }}[{{ i }}]), part{{ t }});
#         endfor
#       endfor
    }
#     endfor
#   else
#     for unit in range(units * s, units * (s + 1))
    {
        let w = array(
#       for i in range(4)
            operand(chunk.words[{{ (16 * unit + 4 * i) * coding.bits // 32 }}], {{ unit }}u, {{ i }}u),
#       endfor
        );
#       for t in range(tokens)
        {
            let x = values[place(tokens[{{ t }}], index, {{ unit }}u)];
            let block = steps[place(tokens[{{ t }}], index, {{ unit }}u)];
            part{{ t }} = fma(unit_sum(w, x, block.y), vec4(bitcast<f32>(block.x)), part{{ t }});
            total{{ t }} = fma(f32(block.y), bitcast<f32>(block.x), total{{ t }});
        }
#       endfor
    }
#     endfor
#   endif
#   for t in range(tokens)
#     if not coding.minimums
    sums[{{ t }}] = fma(part{{ t }}, scale, sums[{{ t }}]);
#     elif rule == "float"
    sums[{{ t }}] += part{{ t }};
#     else
    sums[{{ t }}] += part{{ t }} * scale + total{{ t }} * offset;
#     endif
#   endfor
  }
# endfor
}
# endblock

# block start
    const turns = (CHUNKS - 1u) / ({{ batch }}u * LANES) + 1u;
#   for a in range(ahead)
    var next{{ a }} = chunk_at(quad, min({{ a }}u * LANES + lane, CHUNKS - 1u));
#   endfor
#   if fused
    let factor0 = prepare(0u, 0u);
    workgroupBarrier();
#   else
#     for t in range(tokens)
    let factor{{ t }} = factors[token{{ t }}];
#     endfor
#   endif
# endblock

# block turn
#   for b in range(batch)
        {
            let index = (turn * {{ batch }}u + {{ b }}u) * LANES + lane;
            let chunk = next{{ b % ahead }};
#     if coding.chunks > (ahead + b) * lanes
            let later = index + {{ ahead }}u * LANES;
            if (later < CHUNKS) { next{{ b % ahead }} = chunk_at(quad, later); }
#     endif
            if (CHUNKS % ({{ batch }}u * LANES) == 0u || index < CHUNKS) {
                multiply(chunk, index, array({% for t in range(tokens) %}token{{ t }}, {% endfor %}));
            }
        }
#   endfor
# endblock
