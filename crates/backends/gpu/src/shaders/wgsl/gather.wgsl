fn work_on(i: u32) {
    let entry = entry_of(index(i)[0], entries());
    if entry < entries() {
        put(i, table(entry, i));
    }
}
