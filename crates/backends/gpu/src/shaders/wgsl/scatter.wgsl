fn entry_for(update: u32) -> u32 { return entry_of(index(update), entries()); }

// Applies vector `i` of update `j` to its `entry`.
fn apply(j: u32, entry: u32, i: u32) {
    var own = update(j, i);
    if !REPLACES {
        let old = present(entry, i);
        for (var e = 0u; e < WIDTH; e++) {
            own[e] = combine(old[e], own[e]);
        }
    }
    put(entry, i, own);
}
