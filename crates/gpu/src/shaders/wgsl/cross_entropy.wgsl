fn work_on_row(row: u32, thread: u32, writes: bool) {
    let found = powers(row, thread);
    if writes && lane_of(thread) == 0u {
        // A run goes on after a fault. NaN keeps a step of training from being taken.
        let entry = entry_of(label(row), len());
        put(row, 0u, select(nan(), math_log(found.y) + (found.x - x(row, entry)), entry < len()));
    }
}
