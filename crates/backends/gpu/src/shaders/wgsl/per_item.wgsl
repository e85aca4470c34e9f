// One thread for each of `count()` items.
fn work(group: u32, thread: u32) {
    if group * THREADS + thread < count() {
        work_on(group * THREADS + thread);
    }
}
