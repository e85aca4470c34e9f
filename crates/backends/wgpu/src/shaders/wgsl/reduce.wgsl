// A long reduction is cut into `splits()` splits of `split_len()` terms. Each is a row here.
fn work_on_row(row: u32, thread: u32, writes: bool) {
    let first = row % splits() * split_len();
    var a = identity();
    for (var i = first + lane_of(thread); i < min(first + split_len(), len()); i += LANES) {
        a = combine(a, term(row / splits(), i));
    }
    a = total(thread, a);
    if writes && lane_of(thread) == 0u {
        put(row, finish(row, a));
    }
}
