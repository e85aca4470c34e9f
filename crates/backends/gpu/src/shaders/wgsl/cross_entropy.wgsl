fn work_on_row(row: u32, thread: u32, writes: bool) {
    let found = softmax_stats(row, thread);
    if writes && lane_of(thread) == 0u {
        let classes = len() * WIDTH;
        let entry = entry_of(label(row), classes);
        if entry < classes {
            put(row, math_log(found.y) + (found.x - logit(row, entry)));
        } else {
            put(row, nan());
        }
    }
}
