// LANES threads work on each of `count()` rows of `len()` elements. Spare threads repeat the last
// row, and write nothing, since all must reach the barriers.

fn lane_of(thread: u32) -> u32 { return thread / LANE_STRIDE % LANES; }

fn work(group: u32, thread: u32) {
    let row = group * (THREADS / LANES) + select(thread % LANE_STRIDE, thread / LANES, LANE_STRIDE == 1u);
    work_on_row(min(row, count() - 1u), thread, row < count());
}
