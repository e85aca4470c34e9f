fn as_offset(index: vec2u) -> u32 { return select(0xffffffffu, index.x, index.y == 0u); }
fn query_offset(sequence: u32) -> u32 { return as_offset(query_offsets(sequence)); }
fn key_offset(sequence: u32) -> u32 { return as_offset(key_offsets(sequence)); }

// The tables are data, and may point anywhere.
fn check_tables(group: u32, thread: u32) {
    for (var sequence = thread; group == 0u && sequence < sequences(); sequence += THREADS) {
        let starts = vec2(query_offset(sequence), key_offset(sequence));
        let ends = vec2(query_offset(sequence + 1u), key_offset(sequence + 1u));
        let ends_right = ends.x == queries() && select(ends.y == keys(), ends.y != 0xffffffffu, IS_PAGED);
        if any(starts > ends) || (sequence == 0u && any(starts != vec2u())) || (sequence + 1u == sequences() && !ends_right) {
            fail(BAD_OFFSETS, vec2u(), 0u);
        } else if ends.y - starts.y > keys() && ends.y != 0xffffffffu {
            fail(NO_ROOM, vec2u(), ends.y - starts.y);
        }
    }
}
