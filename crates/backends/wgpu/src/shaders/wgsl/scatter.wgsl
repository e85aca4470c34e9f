// A thread owns one element of every PARTS-th entry, and goes through all updates. So those that
// meet keep their order.
fn work_on(i: u32) {
    let element = i % width();
    for (var turn = 0u; turn < turns(); turn++) {
        let entry = entry_of(index(turn), entries());
        if entry < entries() && entry % PARTS == i / width() {
            put(entry, element, combine(present(entry, element), update(turn, element)));
        }
    }
}
