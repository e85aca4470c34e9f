fn first_key(sequence: u32) -> u32 { return 0u; }

fn place_of(sequence: u32, j: u32) -> vec2u {
    return vec2(entry_of(page_table(sequence, j / page_size()), pages()), j % page_size());
}
