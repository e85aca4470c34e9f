fn first_key(sequence: u32) -> u32 { return key_offset(sequence); }
fn place_of(sequence: u32, j: u32) -> vec2u { return vec2(0u, first_key(sequence) + j); }
