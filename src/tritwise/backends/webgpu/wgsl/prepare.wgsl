{# prepare(token, share): makes a row of x ready for a product with packed weights, and returns the factor by
   which that product must be multiplied. The RMS norm's divisor is part of that factor.

   "float"           `values` has the row's quads.
   "int8"            `values` has a unit of 16 bytes in the order of `packed.wgsl`'s fields, and `steps`
                     has the step and the sum of each block of `block_units` units.
   "int8_per_token"  The same with steps of 1, rounded exactly as in training.

   With a `rotation`, which only "int8" takes, this prepares segment `share` of the row alone, and only
   segment 0 gets the factor. The includer declares the two arrays. #}
# from "macros.wgsl" import reductions, spread with context
# if normed
{{ reductions("squares", "f32", ["sum"]) }}
# endif

# set ragged = coding.columns % 64 != 0
# include "reading.wgsl"

fn norm_factor(squares: f32) -> f32 {
# if normed
    return inverseSqrt(sum_squares(squares) / {{ coding.columns }}.0 + params.eps);
# else
    return 1.0;
# endif
}

# if rule == "float"
fn prepare(token: u32, share: u32) -> f32 {
    let row = x_row(token);
    var squares = 0.0;
#   call spread(16 * coding.chunks)
        let reading = read_quad(row, item);
        squares += reading.squares;
        values[place(token, item / 16u, item % 16u)] = reading.value;
#   endcall
    return norm_factor(squares);
}
# else

// The quad of x that is the i-th of a unit.
fn unit_quad(unit: u32, i: u32) -> u32 {
#   if coding.bits == 1 and coding.paired
    return 8u * (unit / 2u) + 2u * i + unit % 2u;
#   elif coding.bits == 1
    return 4u * unit + 2u * (i % 2u) + i / 2u;
#   else
    return 4u * unit + i;
#   endif
}

fn in_field_order(v: mat4x4<f32>) -> mat4x4<f32> {
#   if coding.bits == 8
    return v;
#   elif coding.bits == 4
    return mat4x4(
        vec4(v[0].xz, v[1].xz), vec4(v[0].yw, v[1].yw), vec4(v[2].xz, v[3].xz), vec4(v[2].yw, v[3].yw),
    );
#   else
    return transpose(v);
#   endif
}

// Adding 1.5 * 2^23 rounds to nearest even, and leaves the two's complement in the low byte.
fn to_bytes(v: vec4<f32>) -> u32 { return pack4xU8(bitcast<vec4<u32>>(v + 12582912.0)); }

#   if rule == "int8_per_token"
{{ reductions("size", "u32", ["max"]) }}

// 127 / top, correctly rounded, by long division: a GPU's own quotient may be off by 2.5 ulp.
fn training_scale(top: u32) -> f32 {
    let divisor = (top & 0x7fffffu) | 0x800000u;
    let doubled = u32(divisor > (127u << 17u));
    var rest = (127u << (17u + doubled)) - divisor;
    var quotient = 1u;
    for (var digit = 0; digit < 3; digit++) {
        quotient = (quotient << 8u) | ((rest << 8u) / divisor);
        rest = (rest << 8u) % divisor;
    }
    return bitcast<f32>(((259u - doubled - (top >> 23u)) << 23u) + (quotient + 1u) / 2u);
}
#   endif

#   if rotation
#     include "hadamard.wgsl"
const QUADS = {{ coding.columns // 4 }}u;
const SEGMENT = {{ rotation.segment // 4 }}u;

fn source(row: i32, quad: u32) -> Reading {
    return Reading(select(vec4(0.0), rotated[rotated_at(quad % SEGMENT)], quad < QUADS), 0.0);
}
#   else
fn source(row: i32, quad: u32) -> Reading { return read_quad(row, quad); }
#   endif

fn prepare(token: u32, share: u32) -> f32 {
    let row = x_row(token);
    var squares = 0.0;
#   if rotation
    squares = rotate(row, share * SEGMENT, min(SEGMENT, QUADS - share * SEGMENT));
#     if normed
    for (var quad = SEGMENT + thread; quad < QUADS && share == 0u; quad += THREADS) {
        squares += read_quad(row, quad).squares;
    }
#     endif
#   elif rule == "int8_per_token"
    var largest = 0u;
#     call spread(16 * coding.chunks)
        let reading = read_quad(row, item);
        squares += reading.squares;
        largest = max(largest, max4(magnitudes(reading.value)));
#     endcall
    let factor = norm_factor(squares);
    let top = max(magnitudes(vec4(bitcast<f32>(max_size(largest)) * factor)).x, bitcast<u32>(1e-5f));
    let scale = training_scale(top);
    let step = 1.0;
#   endif

#   set units = rotation.segment // 16 if rotation else 4 * coding.chunks
#   call spread(units // block_units)
      let first = share * {{ units }}u + item * {{ block_units }}u;
      if ({{ "true" if 4 * coding.chunks % units == 0 else "first < %du" % (4 * coding.chunks) }}) {
        var size = vec4(0u);
#     for u in range(block_units)
#       for i in range(4)
        let r{{ u }}{{ i }} = source(row, unit_quad(first + {{ u }}u, {{ i }}u));
        squares += r{{ u }}{{ i }}.squares;
        size = max(size, magnitudes(r{{ u }}{{ i }}.value));
#       endfor
#     endfor
#     if rule == "int8"
        let step = bitcast<f32>(max(max4(size), bitcast<u32>(2e-36f))) * (1.0 / 127.0);
        let scale = 1.0 / step;
#     endif
        var sum = 0;
#     for u in range(block_units)
        {
            let v = in_field_order(mat4x4({% for i in range(4) %}r{{ u }}{{ i }}.value, {% endfor %}));
#       set scaled = "v[%d] * scale" if rule == "int8" else "round(v[%d] * factor * scale)"
            let bytes = vec4({% for i in range(4) %}to_bytes({{ scaled % i }}), {% endfor %});
#       for i in "xyzw"
            sum += dot4I8Packed(bytes.{{ i }}, 0x01010101u);
#       endfor
            values[place(token, first / 4u, first % 4u + {{ u }}u)] = bytes;
        }
#     endfor
        steps[place(token, first / 4u, first % 4u)] = vec2(bitcast<i32>(step), sum);
      }
#   endcall

#   if rule == "int8"
    return norm_factor(squares);
#   else
    return select(bitcast<f32>(top), 1.0 / scale, top < INFINITY_BITS);
#   endif
}
# endif
