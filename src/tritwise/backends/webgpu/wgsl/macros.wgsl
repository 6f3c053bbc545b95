{# Declares the storage buffer that the host binds under `name`. #}
# macro buffer(name, element)
@group(0) @binding({{ bindings.index(name) + 1 }})
var<storage, {{ "read_write" if name in written else "read" }}> {{ name }}: array<{{ element }}>;
# endmacro

{# Runs the caller's body for each `item` below `count`, with the workgroup's threads taking turns.
   Short loops are unrolled, so that their loads are in flight together. #}
# macro spread(count)
#   if count > unroll * threads
for (var item = thread; item < {{ count }}u; item += THREADS) { {{ caller() }} }
#   else
#     for first in range(0, count, threads)
{
    let item = {{ first }}u + thread;
    {% if first + threads > count %}if (item < {{ count }}u){% endif %} { {{ caller() }} }
}
#     endfor
#   endif
# endmacro

{# Defines sum_NAME and max_NAME, as far as `wanted`: every thread passes a value and gets the result.
   Both are barriers. THREADS is a power of two, and a subgroup has any width from 4 up. #}
# macro reductions(name, type, wanted)
#   set fan = [threads // 4, 16] | min
var<workgroup> {{ name }}_parts: array<{{ type }}, {{ threads // 4 if subgroups else threads }}>;
#   for op in wanted
fn {{ op }}_two_{{ name }}(a: {{ type }}, b: {{ type }}) -> {{ type }} {
    return {{ "a + b" if op == "sum" else "max(a, b)" }};
}

fn {{ op }}_{{ name }}(value: {{ type }}) -> {{ type }} {
    workgroupBarrier();
#     if subgroups
#       set across = "subgroupAdd" if op == "sum" else "subgroupMax"
    let part = {{ across }}(value);
    if (subgroup.lane == 0u) { {{ name }}_parts[subgroup.index] = part; }
    workgroupBarrier();
    var total = {{ "%s()" % type if op == "sum" else "part" }};
    for (var i = subgroup.lane; i < subgroup.count; i += subgroup.width) {
        total = {{ op }}_two_{{ name }}(total, {{ name }}_parts[i]);
    }
    return {{ across }}(total);
#     else
    {{ name }}_parts[thread] = value;
    workgroupBarrier();
    var total = value;
    if (thread < {{ fan }}u) {
        for (var i = 1u; i < THREADS / {{ fan }}u; i++) {
            total = {{ op }}_two_{{ name }}(total, {{ name }}_parts[thread + i * {{ fan }}u]);
        }
        {{ name }}_parts[thread] = total;
    }
    workgroupBarrier();
    total = {{ name }}_parts[0];
    for (var i = 1u; i < {{ fan }}u; i++) { total = {{ op }}_two_{{ name }}(total, {{ name }}_parts[i]); }
    return total;
#     endif
}
#   endfor
# endmacro
