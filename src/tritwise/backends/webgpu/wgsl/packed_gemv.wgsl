{# Few tokens on packed weights. A thread takes one chunk of four rows at a time, and keeps the loads of
   `ahead` chunks in flight. With one token, the workgroup prepares it while the first of them arrive.

   Overflow  An integer sum covers 16 products of at most 255 * 127, and is exact in a float. #}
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
    return Chunk(
        array({% for plane in range(2 * coding.bits) %}word_at(quad, index, {{ plane }}u), {% endfor %}),
        array({% for s in range(coding.spans) %}group_at(quad, 64u * index + {{ 16 * units * s }}u), {% endfor %}),
    );
}

// A code's level over STRIDE, with no conversion: the code is masked into the mantissa of the power of
// two for which it counts in ones. Bit 0 of the mantissa is left for the half that 1-bit levels need.
fn level(word: vec4<u32>, bit: u32) -> vec4<f32> {
    let moved = select(word << vec4(1u), word >> vec4(15u), bit >= 16u);
    let low = bit % 16u + 1u;
    let power = (150u - low) << 23u;
    let raised = bitcast<vec4<f32>>((moved & vec4(((1u << BITS) - 1u) << low)) | vec4(power));
    return raised - (bitcast<f32>(power) + ZERO / STRIDE);
}

fn multiply(chunk: Chunk, index: u32, tokens: array<u32, TILE_ROWS>) {
# for s in range(coding.spans)
  {
    let scale = widen(chunk.groups[{{ s }}].scale){% if rule == "float" %} * STRIDE{% endif %};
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
#       for i in range(4)
        let field{{ i }} = field(chunk.words[{{ (16 * unit + 4 * i) * coding.bits // 32 }}], {{ unit }}u, {{ i }}u);
#       endfor
#       for t in range(tokens)
        {
            let x = values[place(tokens[{{ t }}], index, {{ unit }}u)];
            let block = steps[place(tokens[{{ t }}], index, {{ unit }}u)];
            let exact = -FIELD_ZERO * block.y{% for i in range(4) %} + dot_rows(field{{ i }}, x[{{ i }}]){% endfor %};
            part{{ t }} = fma(vec4<f32>(exact), vec4(bitcast<f32>(block.x)), part{{ t }});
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
    const turns = (CHUNKS - 1u) / ({{ ahead }}u * LANES) + 1u;
#   for a in range(ahead)
    var next{{ a }} = chunk_at(quad, min({{ a }}u * LANES + lane, CHUNKS - 1u));
#   endfor
#   if fused
    let factor0 = prepare(0u);
    workgroupBarrier();
#   else
#     for t in range(tokens)
    let factor{{ t }} = factors[token{{ t }}];
#     endfor
#   endif
# endblock

# block turn
#   for a in range(ahead)
        {
            let index = (turn * {{ ahead }}u + {{ a }}u) * LANES + lane;
            let chunk = next{{ a }};
#     if coding.chunks > (ahead + a) * lanes
            if (index + {{ ahead }}u * LANES < CHUNKS) { next{{ a }} = chunk_at(quad, index + {{ ahead }}u * LANES); }
#     endif
            if (CHUNKS % ({{ ahead }}u * LANES) == 0u || index < CHUNKS) {
                multiply(chunk, index, array({% for t in range(tokens) %}token{{ t }}, {% endfor %}));
            }
        }
#   endfor
# endblock
