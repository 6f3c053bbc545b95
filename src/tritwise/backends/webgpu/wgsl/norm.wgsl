{# Layer norm (`center`) or RMS norm of each row of x, or of `out` itself where there is no x.

   Tiling    A workgroup takes a row, and each thread keeps `held` quads of it in registers. With
             held = 0 the row is too long for that, and each pass reads it again.
   Accuracy  The second pass also sums the deviations, which corrects the rounding of the mean. #}
# extends "kernel.wgsl"
# block kernel
# from "macros.wgsl" import reductions with context
# set x = "x" if "x" in bindings else "out"
{{ reductions("moments", "vec2<f32>", ["sum"]) }}

# macro each_quad()
#   for i in range(held)
    { let quad = thread + {{ i }}u * THREADS; let v = held{{ i }}; {{ caller() }} }
#   else
    for (var quad = thread; 4u * quad < params.out_lengths.w; quad += THREADS) {
        let v = {{ x }}_load(row, quad);
        {{ caller() }}
    }
#   endfor
# endmacro

fn run(group: u32) {
    let row = {{ x }}_row(group);
    let count = f32(params.out_lengths.w);
# for i in range(held)
    let held{{ i }} = {{ x }}_load(row, thread + {{ i }}u * THREADS);
# endfor

    var mean = 0.0;
# if center
    var total = vec4(0.0);
#   call each_quad()
        total += v;
#   endcall
    mean = sum_moments(vec2(sum4(total), 0.0)).x / count;
# endif

    var first = vec4(0.0);
    var second = vec4(0.0);
# call each_quad()
        let deviation = select(vec4(0.0), v - mean, {{ x }}_inside(quad));
        first += deviation;
        second += deviation * deviation;
# endcall
    let moments = sum_moments(vec2(sum4(first), sum4(second))) / count;
    let drift = {{ "moments.x" if center else "0.0" }};
    let scale = inverseSqrt(abs(moments.y - drift * drift) + params.eps);

    let result = out_row(group);
# call each_quad()
        var y = fma(v - mean, vec4(scale), vec4(-drift * scale));
#   if "weight" in bindings
        y *= weight_peek(params.weight_start, quad);
#   endif
#   if "bias" in bindings
        y += bias_peek(params.bias_start, quad);
#   endif
        out_store(result, quad, y);
# endcall
}
# endblock
