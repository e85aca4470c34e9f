fn first_key(sequence: u32) -> u32 { return 0u; }

fn place_of(sequence: u32, j: u32) -> vec2u {
    let page = entry_of(page_table(sequence, j / page_size()), pages());
    return vec2(min(page, pages() - 1u), j % page_size());
}
