// A row here is one stretch of the terms of one total.
fn work_on_row(row: u32, thread: u32, writes: bool) {
    let first = row % stretches() * stretch();
    var a = identity();
    for (var i = first + lane_of(thread); i < min(first + stretch(), len()); i += LANES) {
        a = combine(a, term(row / stretches(), i));
    }
    a = total(thread, a);
    if writes && lane_of(thread) == 0u {
        put(row, finish(row, a));
    }
}
