{# Few tokens on dense weights. In a turn a thread takes `batch` blocks of 4 x 4 weights. With a `gain`, x is
   RMS-normed on the way.

   Every sum is one chain of fma() in the order of K, whatever the alignment and the number of tokens. #}
# extends "gemv.wgsl"

# block declarations
# include "reading.wgsl"
# endblock

# block start
    let turns = (params.x_lengths.w - 1u) / ({{ 4 * batch }}u * LANES) + 1u;
#   for i in range(4)
    let w{{ i }} = w_row(tile.weight_row + min(4u * quad + {{ i }}u, params.outputs - 1u));
#   endfor
#   for t in range(tokens)
    let x{{ t }} = x_row(token{{ t }});
    var factor{{ t }} = 1.0;
    var squares{{ t }} = 0.0;
#   endfor
# endblock

# block turn
#   for a in range(batch)
        let at{{ a }} = (turn * {{ batch }}u + {{ a }}u) * LANES + lane;
        let block{{ a }} = transpose(mat4x4(
            {% for i in range(4) %}w_{{ "load" if ragged else "peek" }}(w{{ i }}, at{{ a }}), {% endfor %}));
#   endfor
#   for a in range(batch)
#     for t in range(tokens)
        {
            let reading = read_quad(x{{ t }}, at{{ a }});
            squares{{ t }} += reading.squares;
#       for k in range(4)
            sums[{{ t }}] = fma(block{{ a }}[{{ k }}], vec4(reading.value[{{ k }}]), sums[{{ t }}]);
#       endfor
        }
#     endfor
#   endfor
# endblock

# block end
#   for t in range(tokens) if "gain" in bindings
    let mean{{ t }} = across_lanes(vec4(squares{{ t }}), lane).x / f32(params.x_lengths.w);
    factor{{ t }} = inverseSqrt(mean{{ t }} + params.eps);
    workgroupBarrier();
#   endfor
# endblock
