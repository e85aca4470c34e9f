// Selects among constants, since indexing an array would put it in memory.
fn level(code: u32) -> f32 {
    let is_odd_word = (code & 4u) != 0u;
    let word = select(select(LEVELS_0, LEVELS_1, is_odd_word), select(LEVELS_2, LEVELS_3, is_odd_word), code >= 8u);
    return f32(extractBits(word, code % 4u * 8u, 8u));
}
