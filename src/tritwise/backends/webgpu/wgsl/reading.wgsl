// A quad of x times its gain, and its sum of squares before that. Past a `ragged` row's end it is zero.
struct Reading { value: vec4<f32>, squares: f32 }

fn read_quad(row: i32, quad: u32) -> Reading {
    let v = x_{{ "load" if ragged else "peek" }}(row, quad);
    return Reading(v{% if "gain" in bindings %} * gain_peek(params.gain_start, quad){% endif %}, dot(v, v));
}
