{# Many prepared int8 tokens on packed weights. A slice is one chunk, unpacked to bytes as it is staged.

   Overflow  An integer sum covers a block of at most 32 products of 255 * 127, and is exact in a float. #}
# extends "gemm.wgsl"
# block declarations
# include "packed.wgsl"
# include "prepared.wgsl"
# set w_items, x_items = 4 * quads * across, 4 * tokens * threads // across
# set w_rounds, x_rounds = (w_items + threads - 1) // threads, (x_items + threads - 1) // threads
# set unit_words = [coding.bits // 2, 1] | max
const BLOCK_UNITS = {{ block_units }}u;
const BLOCKS = 4u / BLOCK_UNITS;

var<workgroup> w_fields: array<vec4<u32>, 16u * TILE_QUADS>;
var<workgroup> w_scales: array<vec4<f32>, BLOCKS * TILE_QUADS>;
var<workgroup> w_minimums: array<vec4<f32>, BLOCKS * TILE_QUADS>;
var<workgroup> x_units: array<vec4<u32>, 4u * TILE_ROWS>;
var<workgroup> x_steps: array<vec2<i32>, BLOCKS * TILE_ROWS>;

// A thread fetches units: of a quad of weight rows, and of a token.
struct WeightUnit { words: array<vec4<u32>, {{ unit_words }}>, group: Group }
struct TokenUnit { bytes: vec4<u32>, block: vec2<i32> }
var<private> w_fetched: array<WeightUnit, {{ w_rounds }}>;
var<private> x_fetched: array<TokenUnit, {{ x_rounds }}>;

fn turns() -> u32 { return CHUNKS; }
fn factor_of(token: u32) -> f32 { return factors[token]; }

# macro each_weight_unit()
#   for r in range(w_rounds)
    if ({{ r }}u * THREADS + thread < {{ w_items }}u) {
        let quad = ({{ r }}u * THREADS + thread) % TILE_QUADS;
        let unit = ({{ r }}u * THREADS + thread) / TILE_QUADS;
        {{ caller("w_fetched[%d]" % r) }}
    }
#   endfor
# endmacro

# macro each_token_unit()
#   for r in range(x_rounds)
    if ({{ r }}u * THREADS + thread < {{ x_items }}u) {
        let token = ({{ r }}u * THREADS + thread) / 4u;
        let unit = thread % 4u;
        {{ caller("x_fetched[%d]" % r) }}
    }
#   endfor
# endmacro

fn fetch(tile: Tile, turn: u32) {
# call(held) each_weight_unit()
        let source = min(tile.quad + quad, tile.last_quad);
        let plane = plane_of(16u * unit);
        {{ held }} = WeightUnit(
            array({% for i in range(unit_words) %}word_at(source, turn, plane + {{ i }}u), {% endfor %}),
            group_at(source, 64u * turn + 16u * unit),
        );
# endcall
# call(held) each_token_unit()
        let at = place(min(tile.token + token, tile.last_token), turn, unit);
        {{ held }} = TokenUnit(values[at], steps[at]);
# endcall
}

fn stage(turn: u32) {
# call(held) each_weight_unit()
#   for i in range(4)
        w_fields[(4u * unit + {{ i }}u) * TILE_QUADS + quad] =
            field({{ held }}.words[{{ i * unit_words // 4 }}], unit, {{ i }}u);
#   endfor
        if (unit % BLOCK_UNITS == 0u) {
            w_scales[unit / BLOCK_UNITS * TILE_QUADS + quad] = widen({{ held }}.group.scale);
#   if coding.minimums
            w_minimums[unit / BLOCK_UNITS * TILE_QUADS + quad] = widen({{ held }}.group.minimum);
#   endif
        }
# endcall
# call(held) each_token_unit()
        x_units[4u * token + unit] = {{ held }}.bytes;
        if (unit % BLOCK_UNITS == 0u) {
            let block = {{ held }}.block;
            x_steps[unit / BLOCK_UNITS * TILE_ROWS + token] =
                vec2(block.x, block.y * {{ 1 if coding.minimums else "-FIELD_ZERO" }});
        }
# endcall
}

fn multiply_block(block: u32) {
# for q in range(quads)
    let scale{{ q }} = w_scales[block * TILE_QUADS + own_quad({{ q }}u)];
#   if coding.minimums
    let minimum{{ q }} = w_minimums[block * TILE_QUADS + own_quad({{ q }}u)];
#   endif
#   for i in range(4 * block_units)
    let w{{ q }}_{{ i }} = w_fields[(4u * BLOCK_UNITS * block + {{ i }}u) * TILE_QUADS + own_quad({{ q }}u)];
#   endfor
# endfor
# for t in range(tokens)
    {
        let token = own_token({{ t }}u);
        let step = bitcast<f32>(x_steps[block * TILE_ROWS + token].x);
        let sum = x_steps[block * TILE_ROWS + token].y;
#   for u in range(block_units)
        let x{{ u }} = x_units[4u * token + BLOCK_UNITS * block + {{ u }}u];
#   endfor
#   for q in range(quads)
        let exact{{ q }} = sum{% if coding.minimums %} * -FIELD_ZERO{% endif %}

#     for i in range(4 * block_units)
            + dot_rows(w{{ q }}_{{ i }}, x{{ i // 4 }}[{{ i % 4 }}])
#     endfor
        ;
        sum{{ t }}_{{ q }} = fma(vec4<f32>(exact{{ q }}), scale{{ q }} * step, sum{{ t }}_{{ q }});
#     if coding.minimums
        sum{{ t }}_{{ q }} -= minimum{{ q }} * (f32(sum) * step);
#     endif
#   endfor
    }
# endfor
}

fn multiply() {
    for (var block = 0u; block < BLOCKS; block++) { multiply_block(block); }
}
# endblock
