{# What all matrix products share: which tile a workgroup takes, and the epilogue.

   The product is out[token, n] = x[token, :] . w[n, :], in batches of params.rows tokens that have
   params.outputs weight rows each. A tile is TILE_ROWS tokens by TILE_QUADS quads of outputs. Tiles
   that share weights run next to each other, so that the cache serves all but the first. #}
struct Tile {
    token: u32,
    last_token: u32,
    quad: u32,
    last_quad: u32,
    weight_row: u32,  // the batch's first
}

fn tile_of(group: u32) -> Tile {
    let last_quad = (params.outputs - 1u) / 4u;
# if single
    return Tile(0u, 0u, group * TILE_QUADS, last_quad, 0u);
# else
    let down = (params.rows + TILE_ROWS - 1u) / TILE_ROWS;
    let across = last_quad / TILE_QUADS + 1u;
    let batch = group / down / across;
    let first = batch * params.rows;
    let quad = group / down % across * TILE_QUADS;
    let token = first + group % down * TILE_ROWS;
    return Tile(token, first + params.rows - 1u, quad, last_quad, batch * params.outputs);
# endif
}

fn addend(token: u32, quad: u32) -> vec4<f32> {
    var y = vec4(0.0);
# if "bias" in bindings
    y = bias_peek(params.bias_start, quad);
# endif
# if accumulate
    y += out_peek(out_row(token), quad);
# endif
    return y;
}

fn finish(token: u32, quad: u32, y: vec4<f32>) {
    let row = out_row(token);
# if gate
#   if gate == "silu"
    let opened = y.xz * sigmoid(y).xz;
#   else
    let opened = max(y.xz, vec2(0.0)) * y.xz;
#   endif
    out_put(row, 2u * quad, opened.x * y.y);
    out_put(row, 2u * quad + 1u, opened.y * y.w);
# else
    out_store(row, quad, y);
# endif
}
