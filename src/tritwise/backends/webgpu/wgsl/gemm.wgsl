{# The frame of a product with many tokens, where arithmetic is the cost.

   Tiling    Threads form a grid that is ACROSS wide. Each keeps the sums of `tokens` tokens by `quads`
             quads of outputs in registers. A turn multiplies one slice of K out of workgroup memory,
             while the next slice is on its way to registers.
   Accuracy  Where K is `long`, sums are set aside every 64 turns, so that no run of additions is.

   A kernel declares fetch(tile, turn), stage(turn), multiply(), turns() and factor_of(token). #}
# extends "kernel.wgsl"
# block kernel
const ACROSS = {{ across }}u;
const DOWN = THREADS / ACROSS;
const TILE_QUADS = {{ quads }}u * ACROSS;
const TILE_ROWS = {{ tokens }}u * DOWN;
# include "product.wgsl"

# for t in range(tokens)
#   for q in range(quads)
var<private> sum{{ t }}_{{ q }}: vec4<f32>;
#   endfor
# endfor

// A thread's q-th quad and t-th token in the tile. Its tokens come in fours, to be read as one vector.
fn own_quad(q: u32) -> u32 { return q * ACROSS + thread % ACROSS; }
fn own_token(t: u32) -> u32 { return 4u * (t / 4u * DOWN + thread / ACROSS) + t % 4u; }

{% block declarations %}{% endblock %}

fn run(group: u32) {
    let tile = tile_of(group);
    var aside: array<array<vec4<f32>, {{ quads }}>, {{ tokens }}>;
    fetch(tile, 0u);
    for (var turn = 0u; turn < turns(); turn++) {
        stage(turn);
        workgroupBarrier();
        fetch(tile, min(turn + 1u, turns() - 1u));
        multiply();
        workgroupBarrier();
# if long
        if (turn % 64u == 63u) {
#   for t in range(tokens)
#     for q in range(quads)
            aside[{{ t }}][{{ q }}] += sum{{ t }}_{{ q }};
            sum{{ t }}_{{ q }} = vec4(0.0);
#     endfor
#   endfor
        }
# endif
    }

# for t in range(tokens)
    if (tile.token + own_token({{ t }}u) <= tile.last_token) {
        let token = tile.token + own_token({{ t }}u);
#   for q in range(quads)
        if (tile.quad + own_quad({{ q }}u) <= tile.last_quad) {
            let quad = tile.quad + own_quad({{ q }}u);
            let sum = sum{{ t }}_{{ q }}{% if long %} + aside[{{ t }}][{{ q }}]{% endif %};
            finish(token, quad, fma(sum, vec4(factor_of(token)), addend(token, quad)));
        }
#   endfor
    }
# endfor
}
# endblock
