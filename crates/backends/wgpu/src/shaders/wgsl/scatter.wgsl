// A thread owns one element of every PARTS-th entry, and goes through all updates. So updates of
// the same entry keep their order.
fn work_on(i: u32) {
    let element = i % width();
    for (var j = 0u; j < update_count(); j++) {
        let entry = entry_of(index(j), entries());
        if entry < entries() && entry % PARTS == i / width() {
            put(entry, element, combine(present(entry, element), update(j, element)));
        }
    }
}
