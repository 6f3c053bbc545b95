{# The frame of a product with few tokens, where reading the weights is the cost.

   Tiling    LANES neighbouring threads share a quad of weight rows and take turns along K. Each has a
             sum for every token of the tile, and a token's sums never depend on the other tokens.
             If the weights are `transposed`, neighbours take neighbouring quads instead.
   Accuracy  Where K is `long`, sums are set aside every 32 rounds, so that no run of additions is. #}
# extends "kernel.wgsl"
# block kernel
const LANES = {{ lanes }}u;
const TILE_ROWS = {{ tokens }}u;
const TILE_QUADS = THREADS / LANES;
# set apart = threads // lanes if transposed | default(false) else 1
const APART = {{ apart }}u;  // threads from a lane to the next
# include "product.wgsl"

var<private> sums: array<vec4<f32>, TILE_ROWS>;
var<workgroup> lane_sums: array<vec4<f32>, THREADS>;

{% block declarations %}{% endblock %}

// The sum over a quad's lanes, in its first lane.
fn across_lanes(own: vec4<f32>, lane: u32) -> vec4<f32> {
    var sum = own;
    lane_sums[thread] = sum;
# for width in [64, 8, 1] if width < lanes
    workgroupBarrier();
    if (lane < {{ width }}u) {
#   for offset in range(width, [lanes, 8 * width] | min, width)
        sum += lane_sums[thread + {{ offset }}u * APART];
#   endfor
        lane_sums[thread] = sum;
    }
# endfor
    return sum;
}

fn run(group: u32) {
    let tile = tile_of(group);
    let lane = thread / APART % LANES;
    let own = tile.quad + {{ "thread % APART" if apart > 1 else "thread / LANES" }};
    let wanted = own <= tile.last_quad;
    let quad = min(own, tile.last_quad);
# for t in range(tokens)
    let token{{ t }} = min(tile.token + {{ t }}u, tile.last_token);
    let addend{{ t }} = addend(token{{ t }}, quad);
    var aside{{ t }} = vec4(0.0);
# endfor
    {% block start %}{% endblock %}

    for (var turn = 0u; turn < turns; turn++) {
        {% block turn %}{% endblock %}

# if long
        if (turn % 32u == 31u) {
#   for t in range(tokens)
            aside{{ t }} += sums[{{ t }}];
            sums[{{ t }}] = vec4(0.0);
#   endfor
        }
# endif
    }
    {% block end %}{% endblock %}

# for t in range(tokens)
#   if t
    workgroupBarrier();
#   endif
    let sum{{ t }} = across_lanes(sums[{{ t }}]{% if long %} + aside{{ t }}{% endif %}, lane);
    if (lane == 0u && wanted && tile.token + {{ t }}u <= tile.last_token) {
        finish(token{{ t }}, quad, fma(sum{{ t }}, vec4(factor{{ t }}), addend{{ t }}));
    }
# endfor
}
# endblock
