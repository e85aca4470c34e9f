fn work_on_row(row: u32, thread: u32, writes: bool) {
    let found = softmax_stats(row, thread);
    if writes && lane_of(thread) == 0u {
        let entry = min(entry_of(label(row), len()), len() - 1u);
        put(row, 0u, math_log(found.y) + (found.x - x(row, entry)));
    }
}
