{# Many tokens in float32, on dense or packed weights. A slice is 16 columns.

   Operands travel as blocks of four rows by four columns, one vector to a column. An operand named in
   `transposed` is bound as [K, rows], so that a block is four aligned loads either way round. #}
# extends "gemm.wgsl"
# block declarations
# set operands = {"x": tokens * threads // across // 4, "w": quads * across}
# set blocks = 4 * (operands.x + operands.w)
# set rounds = (blocks + threads - 1) // threads
# if coding
#   include "packed.wgsl"
# endif

# for name, width in operands.items()
var<workgroup> {{ name }}_slice: array<vec4<f32>, {{ 16 * width }}>;

// The XOR spreads the four threads that store one quad's blocks over the banks.
fn {{ name }}_place(column: u32, quad: u32) -> u32 {
    return column * {{ width }}u + (quad ^ (column / 4u * 2u % {{ width }}u));
}

fn {{ name }}_block(first: u32, last: u32, column_quad: u32) -> mat4x4<f32> {
#   if name == "w" and coding
    return packed_block(min(first, last) / 4u, column_quad);
#   elif name in transposed
    let rows = min(indices(column_quad), vec4(params.columns - 1u));
    return {{ name }}_rows(rows, first / 4u);
#   else
    let rows = min(first + indices(0u), vec4(last));
    return transpose({{ name }}_rows(rows, column_quad));
#   endif
}
# endfor

const X_BLOCKS = {{ 4 * operands.x }}u;
const BLOCKS = {{ blocks }}u;
var<private> fetched: array<mat4x4<f32>, {{ rounds }}>;

fn turns() -> u32 { return (params.columns + 15u) / 16u; }
fn factor_of(token: u32) -> f32 { return 1.0; }

fn fetch(tile: Tile, turn: u32) {
    let column_quad = 4u * turn + thread % 4u;
# for r in range(rounds)
    {
        let block = {{ r }}u * THREADS + thread;
        if (block < X_BLOCKS) {
            fetched[{{ r }}] = x_block(tile.token + block / 4u * 4u, tile.last_token, column_quad);
        } else if (block < BLOCKS) {
            let first = tile.weight_row + 4u * (tile.quad + (block - X_BLOCKS) / 4u);
            fetched[{{ r }}] = w_block(first, tile.weight_row + params.outputs - 1u, column_quad);
        }
    }
# endfor
}

fn stage(turn: u32) {
# for r in range(rounds)
#   for i in range(4)
    {
        let block = {{ r }}u * THREADS + thread;
        let column = 4u * (thread % 4u) + {{ i }}u;
        var v = fetched[{{ r }}][{{ i }}];
#     if ragged
        v = select(vec4(0.0), v, 16u * turn + column < params.columns);
#     endif
        if (block < X_BLOCKS) {
            x_slice[x_place(column, block / 4u)] = v;
        } else if (block < BLOCKS) {
            w_slice[w_place(column, (block - X_BLOCKS) / 4u)] = v;
        }
    }
#   endfor
# endfor
}

fn multiply_column(column: u32) {
# for q in range(quads)
    let w{{ q }} = w_slice[w_place(column, own_quad({{ q }}u))];
# endfor
# for t in range(tokens)
#   if t % 4 == 0
    let x{{ t }} = x_slice[x_place(column, own_token({{ t }}u) / 4u)];
#   endif
#   for q in range(quads)
    sum{{ t }}_{{ q }} = fma(w{{ q }}, vec4(x{{ t - t % 4 }}[{{ t % 4 }}]), sum{{ t }}_{{ q }});
#   endfor
# endfor
}

fn multiply() {
# for column in range(16)
    multiply_column({{ column }}u);
# endfor
}
# endblock
