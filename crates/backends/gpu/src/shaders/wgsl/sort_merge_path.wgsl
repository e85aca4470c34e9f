// How many of the first `rank` entries of a merge come from each of its two runs. Among equal keys,
// those of the first run come first.
fn PATH(row: u32, starts: vec2u, lens: vec2u, rank: u32) -> vec2u {
    var low = rank - min(rank, lens.y);
    var high = min(rank, lens.x);
    while low < high {
        let middle = (low + high) / 2u;
        if precedes(ENTRY(row, starts.y + rank - 1u - middle), ENTRY(row, starts.x + middle)) {
            high = middle;
        } else {
            low = middle + 1u;
        }
    }
    return vec2(low, rank - low);
}
