// A long reduction is cut into `splits()` splits of `split_len()` vectors. Each is a row here.
fn work_on_row(row: u32, thread: u32, writes: bool) {
    let kept = row / splits();
    let split = row % splits();
    let first = split * split_len();
    var a = identity();
    for (var i = first + lane_of(thread); i < min(first + split_len(), len()); i += LANES) {
        let terms = term(kept, i);
        for (var e = 0u; e < WIDTH; e++) {
            a = combine(a, terms[e]);
        }
    }
    a = total(thread, a);
    if writes && lane_of(thread) == 0u {
        put(kept, split, finish(kept, a));
    }
}
