// The totals make `columns()` vectors. A long reduction is cut into `splits()` splits of
// `split_len()` terms, and each split of each vector is a row here.
fn work_on_row(row: u32, thread: u32, writes: bool) {
    let column = row % columns();
    let split = row / columns();
    var totals: Vector;
    for (var e = 0u; e < WIDTH; e++) {
        totals[e] = identity();
    }
    for (var done = 0u; done < split_len(); done += LANES) {
        let i = split * split_len() + done + lane_of(thread);
        if i < len() {
            let terms = term(i, column);
            for (var e = 0u; e < WIDTH; e++) {
                totals[e] = combine(totals[e], terms[e]);
            }
        }
    }
    for (var e = 0u; e < WIDTH; e++) {
        totals[e] = total(thread, totals[e]);
    }
    if writes && lane_of(thread) == 0u {
        put(split, column, finish(column, totals));
    }
}
