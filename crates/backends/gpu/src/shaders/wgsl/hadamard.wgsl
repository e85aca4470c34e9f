// One thread for each of `count()` elements. A workgroup has whole blocks of BLOCK elements, and
// takes them through the butterflies in shared memory.

var<workgroup> partners: array<f32, THREADS>;

fn work(group: u32, thread: u32) {
    let i = group * THREADS + thread;
    var own = scaled(min(i, count() - 1u)) * norm();
    for (var reach = 1u; reach < BLOCK; reach *= 2u) {
        partners[thread] = own;
        workgroupBarrier();
        own = partners[thread ^ reach] + select(own, -own, (thread & reach) != 0u);
        workgroupBarrier();
    }
    if i < count() {
        put(i, own);
    }
}
