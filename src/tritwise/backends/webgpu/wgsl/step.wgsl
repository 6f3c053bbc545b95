{# What the host says about a step; `rows.py` has the same record. Entry i describes row i,
   output i and segment i. #}
# from "macros.wgsl" import buffer with context
struct Draw {
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    key: u32,
    penalty: f32,
    has_seen: u32,
    has_allowed: u32,
}

struct Entry {
    token: i32,       // negative for the one last sampled in this slot
    position: u32,
    slot: u32,
    followers: u32,   // rows of this segment from here on, this one included; 0 for a row of padding
    rank: u32,        // rows of this segment before this one
    state_in: i32,    // negative for none
    state_out: u32,
    output_row: u32,
    segment_row: i32, // where the segment starts, or -1 if there are not that many
    draw: Draw,
    turns: array<vec2<f32>, {{ turns }}>,  // cosine and sine of each rotary frequency
}
{{ buffer("entries", "Entry") }}

# if "sampled" in bindings
{{ buffer("sampled", "i32") }}

fn token_of(row: u32) -> u32 {
    let token = entries[row].token;
    return u32(max(select(token, sampled[entries[row].slot], token < 0), 0));
}
# endif
