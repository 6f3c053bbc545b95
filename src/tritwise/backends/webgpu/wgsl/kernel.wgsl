{# The frame of every kernel: its parameters, its array views, and an entry point that calls run(group).

   Shaders are Jinja templates; lines that start with # are template statements. A quad is four
   neighbours along an axis. Workgroups are numbered in one sequence, folded into a 2-D grid. #}
# from "macros.wgsl" import buffer with context
const THREADS = {{ threads }}u;

struct Params {
# for name, type, _ in fields
    {{ name }}: {{ type }},
# endfor
}
# if fields and fields[0][2]
const params = Params({% for _, type, values in fields %}{{ type }}({{ values | join(", ") }}), {% endfor %});
# else
@group(0) @binding(0) var<uniform> params: Params;
# endif

var<private> thread: u32;
# if subgroups
struct Subgroup { index: u32, count: u32, lane: u32, width: u32 }
var<private> subgroup: Subgroup;
# endif

fn sum4(v: vec4<f32>) -> f32 { return (v.x + v.y) + (v.z + v.w); }
fn max4(v: vec4<u32>) -> u32 { return max(max(v.x, v.y), max(v.z, v.w)); }
fn sigmoid(x: vec4<f32>) -> vec4<f32> { return 1.0 / (1.0 + exp(min(-x, vec4(80.0)))); }
fn indices(quad: u32) -> vec4<u32> { return 4u * quad + vec4(0u, 1u, 2u, 3u); }

// The bits of |v| order like the values, with NaN above infinity, which max() on floats would drop.
const INFINITY_BITS = 0x7f800000u;
fn magnitudes(v: vec4<f32>) -> vec4<u32> { return bitcast<vec4<u32>>(v) & vec4(0x7fffffffu); }

# include "halves.wgsl"
# for name, form in views
#   include "view.wgsl"
# endfor

{% block kernel %}{% endblock %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
# if subgroups
    @builtin(subgroup_id) index: u32,
    @builtin(num_subgroups) count: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) width: u32,
# endif
) {
    thread = local;
# if subgroups
    subgroup = Subgroup(index, count, lane, width);
# endif
    let group = id.y * grid.x + id.x;
    if (group < params.groups) { run(group); }
}
