// A thread owns one vector of every PARTS-th entry, and goes through all updates. So updates of the
// same entry keep their order.
fn work_on(i: u32) {
    for (var j = 0u; j < update_count(); j++) {
        let entry = entry_for(j);
        if entry < entries() && entry % PARTS == i / len() {
            apply(j, entry, i % len());
        }
    }
}
