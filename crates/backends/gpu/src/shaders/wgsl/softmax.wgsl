fn work_on_row(row: u32, thread: u32, writes: bool) {
    let found = softmax_stats(row, thread);
    for (var i = lane_of(thread); writes && i < len(); i += LANES) {
        var own = x(row, i);
        for (var e = 0u; e < WIDTH; e++) {
            own[e] = exp_nonpositive(own[e] - found.x) / found.y;
        }
        put(row, i, own);
    }
}
