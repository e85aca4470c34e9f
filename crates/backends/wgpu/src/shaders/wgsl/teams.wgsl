// A team of LANES threads works on each of `count()` rows of `len()` elements. Spare teams repeat
// the last row, and write nothing, since all must reach the barriers.

fn lane_of(thread: u32) -> u32 { return thread / LANE_STEP % LANES; }

fn work(group: u32, thread: u32) {
    let row = group * (THREADS / LANES) + select(thread % LANE_STEP, thread / LANES, LANE_STEP == 1u);
    work_on_row(min(row, count() - 1u), thread, row < count());
}
