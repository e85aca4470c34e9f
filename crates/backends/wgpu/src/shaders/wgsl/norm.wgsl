fn work_on_row(row: u32, thread: u32, writes: bool) {
    let found = moments(row, thread);
    for (var i = lane_of(thread); writes && i < len(); i += LANES) {
        put(row, i, (x(row, i) - found.x) * inverseSqrt(found.y) * gain(row, i) + bias(row, i));
    }
}
