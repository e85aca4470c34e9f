fn work_on(i: u32) {
    // A run goes on after a fault. All ones are NaN, which keeps a step of training from being taken.
    let entry = entry_of(index(i), entries());
    put(i, select(~Element(), table(i, entry), entry < entries()));
}
