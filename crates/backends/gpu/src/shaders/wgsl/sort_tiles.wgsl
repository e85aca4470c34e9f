const SIGN = 0x80000000u;
const LAST_KEY = vec2(0xffffffffu, 0xffffffffu);

// An unsigned number in the order of the element. The two zeros are equal, and so are all NaNs.
fn ascending_key(own: vec2u) -> vec2u {
    if !IS_FLOAT {
        return own ^ vec2(0u, select(0u, SIGN, IS_SIGNED));
    }
    // The low word only has to tell a NaN from infinity, and a subnormal from zero.
    let magnitude = (own.y & ~SIGN) | u32(own.x != 0u);
    let key = select(own | vec2(0u, SIGN), ~own, (own.y >= SIGN) & (magnitude != 0u));
    return select(key, LAST_KEY, magnitude > INFINITY_BITS);
}

// Past the end of the row come entries that stay last, since the sort is stable.
fn entry_at(row: u32, i: u32) -> Entry {
    var key = LAST_KEY;
    if i < len() {
        key = ascending_key(bits(row, i));
        key = select(key, ~key, DESCENDING);
    }
    var entry: Entry;
    entry[0] = i;
    entry[1] = key.x;
    entry[WORDS - 1u] = key.y;
    return entry;
}

// The lanes sort one of a row's `tiles()`. Each sorts ITEMS entries in registers, and then ever
// larger blocks of lanes merge their runs.
fn work_on_row(item: u32, thread: u32, writes: bool) {
    let row = item / tiles();
    let tile = item % tiles();
    let lane = lane_of(thread);
    let base = (thread - lane) * ITEMS;
    for (var j = 0u; j < ITEMS; j++) {
        entries[base + j * LANES + lane] = entry_at(row, tile * TILE + j * LANES + lane);
    }
    workgroupBarrier();

    var own: array<Entry, ITEMS>;
    for (var j = 0u; j < ITEMS; j++) {
        own[j] = entries[thread * ITEMS + j];
    }
    // Odd-even transposition, which is stable.
    for (var phase = 0u; phase < ITEMS; phase++) {
        for (var pair = 0u; pair < ITEMS / 2u; pair++) {
            let j = 2u * pair + phase % 2u;
            let earlier = own[j];
            if precedes(own[j + 1u], earlier) {
                own[j] = own[j + 1u];
                own[j + 1u] = earlier;
            }
        }
    }
    share(thread, own);

    for (var block = 1u; block != LANES; block *= 2u) {
        let run = block * ITEMS;
        let rank = (thread & (2u * block - 1u)) * ITEMS;
        let first = thread * ITEMS - rank;
        if rank < kept() {
            own = merged(vec2(first, first + run), vec2(min(run, kept())), rank);
        }
        share(thread, own);
    }

    for (var i = lane; writes && i < min(min(kept(), TILE), len() - tile * TILE); i += LANES) {
        put_entry(0u, row, run_start(tile) + i, entries[base + i]);
    }
}
