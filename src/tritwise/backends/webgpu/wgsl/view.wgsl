{# Access to one strided array of any float type, as rows of quads.

   NAME_row(i)            where row i starts, counting over the leading axes in C order
   NAME_peek(row, quad)   a quad; past the row's end it repeats earlier elements
   NAME_load(row, quad)   the same, with zeros past the end
   NAME_rows(i4, quad)    the same quad of four rows, as by NAME_peek
   NAME_store(row, quad)  writes the elements that exist

   Where `form.aligned`, the host gives the start and steps in quads and one access moves a quad. #}
# set narrow = form.dtype != "float32"
# set shared_words = narrow and not form.aligned and name in written
# set lengths, steps = "params.%s_lengths" % name, "params.%s_steps" % name
# if form.aligned
{{ buffer(name, "vec2<u32>" if narrow else "vec4<f32>") }}
# else
{{ buffer(name, "atomic<u32>" if shared_words else "u32" if narrow else "f32") }}
# endif

fn {{ name }}_row(index: u32) -> i32 {
    var start = params.{{ name }}_start;
    var rest = index;
# for axis in range(2, 3 - form.rank, -1)
    start += i32(rest % {{ lengths }}[{{ axis }}]) * {{ steps }}[{{ axis }}];
    rest /= {{ lengths }}[{{ axis }}];
# endfor
    return start + i32(rest) * {{ steps }}[{{ 3 - form.rank }}];
}

fn {{ name }}_inside(quad: u32) -> vec4<bool> {
    return {{ "vec4(4u * quad)" if form.aligned else "indices(quad)" }} < vec4({{ lengths }}.w);
}

fn {{ name }}_peek(row: i32, quad: u32) -> vec4<f32> {
# if form.aligned
    let stored = {{ name }}[u32(row) + min(quad, {{ lengths }}.w / 4u - 1u)];
    return {{ "widen_%s(stored)" % form.dtype if narrow else "stored" }};
# else
    let at = vec4<u32>(row + vec4<i32>(min(indices(quad), vec4({{ lengths }}.w - 1u))) * {{ steps }}.w);
#   if narrow
#     set word = "atomicLoad(&%s[at.%s / 2u])" if shared_words else "%s[at.%s / 2u]"
    let words = vec4({% for i in "xyzw" %}{{ word % (name, i) }}, {% endfor %});
    return widen_{{ form.dtype }}(join_halves((words >> (16u * (at % 2u))) & vec4(0xffffu)));
#   else
    return vec4({% for i in "xyzw" %}{{ name }}[at.{{ i }}], {% endfor %});
#   endif
# endif
}

fn {{ name }}_load(row: i32, quad: u32) -> vec4<f32> {
    return select(vec4(0.0), {{ name }}_peek(row, quad), {{ name }}_inside(quad));
}

fn {{ name }}_rows(rows: vec4<u32>, quad: u32) -> mat4x4<f32> {
    return mat4x4({% for i in "xyzw" %}{{ name }}_peek({{ name }}_row(rows.{{ i }}), quad), {% endfor %});
}

# if name in written
#   if form.aligned
fn {{ name }}_store(row: i32, quad: u32, value: vec4<f32>) {
    if ({{ name }}_inside(quad).x) {
        {{ name }}[u32(row) + quad] =
            {{ "join_halves(narrow_%s(value))" % form.dtype if narrow else "value" }};
    }
}
#   else
fn {{ name }}_put(row: i32, index: u32, value: {{ "u32" if narrow else "f32" }}) {
    if (index < {{ lengths }}.w) {
        let at = u32(row + i32(index) * {{ steps }}.w);
#     if narrow
        // The word's other half may be another thread's.
        atomicAnd(&{{ name }}[at / 2u], 0xffff0000u >> (16u * (at % 2u)));
        atomicOr(&{{ name }}[at / 2u], value << (16u * (at % 2u)));
#     else
        {{ name }}[at] = value;
#     endif
    }
}

fn {{ name }}_store(row: i32, quad: u32, value: vec4<f32>) {
    let stored = {{ "narrow_%s(value)" % form.dtype if narrow else "value" }};
#     for i in range(4)
    {{ name }}_put(row, 4u * quad + {{ i }}u, stored[{{ i }}]);
#     endfor
}
#   endif
# endif
