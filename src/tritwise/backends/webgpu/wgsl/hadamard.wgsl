{# rotate(row, first, count): leaves in `rotated` the unnormalised Hadamard transform of each block of
   quads `first` to `first + count` of a row, and returns this thread's share of their sum of squares.

   The includer defines read_quad(). The first pass does the butterflies within a quad and the two
   widest, from global memory; each later pass does up to three more, in workgroup memory. #}
# set block_quads = rotation.block // 4
var<workgroup> rotated: array<vec4<f32>, {{ rotation.segment // 4 }}>;

// The XOR keeps every pass clear of bank conflicts.
fn rotated_at(quad: u32) -> u32 { return quad ^ (quad / 8u % 8u); }

fn within_quad(v: vec4<f32>) -> vec4<f32> {
    let pairs = v.xxzz + v.yyww * vec4(1.0, -1.0, 1.0, -1.0);
    return pairs.xyxy + pairs.zwzw * vec4(1.0, 1.0, -1.0, -1.0);
}

{# Threads take `radix` quads that lie `stride` apart, which the caller's body names v0, v1 and so on. #}
# macro butterflies(radix, stride)
    for (var item = thread; item < count / {{ radix }}u; item += THREADS) {
        let base = item / {{ stride }}u * {{ stride * radix }}u + item % {{ stride }}u;
#   for i in range(radix)
        {{ caller(i, "base + %du" % (i * stride)) }}
#   endfor
#   for bit in [1, 2, 4] if bit < radix
#     for i in range(radix) if i // bit % 2 == 0
        { let low = v{{ i }}; v{{ i }} = low + v{{ i + bit }}; v{{ i + bit }} = low - v{{ i + bit }}; }
#     endfor
#   endfor
#   for i in range(radix)
        rotated[rotated_at(base + {{ i * stride }}u)] = v{{ i }};
#   endfor
    }
    workgroupBarrier();
# endmacro

fn rotate(row: i32, first: u32, count: u32) -> f32 {
    var squares = 0.0;
# call(i, quad) butterflies(4, block_quads // 4)
        let reading{{ i }} = read_quad(row, first + {{ quad }});
        squares += reading{{ i }}.squares;
        var v{{ i }} = within_quad(reading{{ i }}.value);
# endcall
# for stride in [1, 8, 64] if stride < block_quads // 4
#   call(i, quad) butterflies([block_quads // 4 // stride, 8] | min, stride)
        var v{{ i }} = rotated[rotated_at({{ quad }})];
#   endcall
# endfor
    return squares;
}
