// Each update is a row. The first of those that share an entry applies them all, in order.
fn work_on_row(row: u32, thread: u32, writes: bool) {
    let entry = entry_for(row);
    // The first such update, and the complement of the last, so that both are minima.
    var ends = vec2(row, ~row);
    for (var j = lane_of(thread); j < count(); j += LANES) {
        if entry_for(j) == entry {
            ends = min(ends, vec2(j, ~j));
        }
    }
    ends = least(thread, ends);
    if !writes || ends.x != row || entry == entries() {
        return;
    }
    let last = ~ends.y;
    for (var j = select(row, last, REPLACES); j <= last; j++) {
        if j == last || entry_for(j) == entry {
            for (var i = lane_of(thread); i < len(); i += LANES) {
                apply(j, entry, i);
            }
        }
    }
}
