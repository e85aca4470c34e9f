fn work_on(i: u32) {
    let entry = entry_of(index(i), entries());
    if entry < entries() {
        put(i, table(i, entry));
    }
}
