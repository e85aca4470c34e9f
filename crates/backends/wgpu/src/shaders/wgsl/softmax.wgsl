fn work_on_row(row: u32, thread: u32, writes: bool) {
    let found = powers(row, thread);
    for (var i = lane_of(thread); writes && i < len(); i += LANES) {
        put(row, i, fade(x(row, i) - found.x) / found.y);
    }
}
