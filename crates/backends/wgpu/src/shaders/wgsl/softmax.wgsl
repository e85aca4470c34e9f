fn work_on_row(row: u32, thread: u32, writes: bool) {
    let found = softmax_stats(row, thread);
    for (var i = lane_of(thread); writes && i < len(); i += LANES) {
        put(row, i, exp_nonpositive(x(row, i) - found.x) / found.y);
    }
}
