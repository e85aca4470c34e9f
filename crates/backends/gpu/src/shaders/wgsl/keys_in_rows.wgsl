// Bad offsets are reported, but the kernel goes on, and must stay within its buffers.
fn first_key(sequence: u32) -> u32 { return min(key_offset(sequence), keys()); }

fn place_of(sequence: u32, j: u32) -> vec2u {
    return vec2(0u, min(first_key(sequence) + j, keys() - 1u));
}
