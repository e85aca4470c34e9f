// Each of `rows()` rows is cut into `splits()` splits of `split_len()` vectors. The lanes go through
// a split in rounds, in which each takes VECTORS neighbouring vectors.
fn work_on_row(item: u32, thread: u32, writes: bool) {
    let row = item % rows();
    let split = item / rows();
    let lane = lane_of(thread);
    var carry = identity();
    if split > 0u {
        carry = end_of(row, split - 1u);
    }
    for (var done = 0u; done < split_len(); done += LANES * VECTORS) {
        let first = split * split_len() + done + lane * VECTORS;
        var own: array<Vector, VECTORS>;
        var total = identity();
        for (var v = 0u; v < VECTORS; v++) {
            if first + v < len() {
                own[v] = x(row, first + v);
                for (var e = 0u; e < WIDTH; e++) {
                    total = combine(total, own[v][e]);
                    own[v][e] = total;
                }
            }
        }

        // A butterfly. `total` covers ever larger blocks of lanes, and `before` the part of the
        // block that precedes this lane.
        var before = identity();
        for (var stage = 0u; stage < countTrailingZeros(LANES); stage++) {
            let other = exchange(thread, total, LANE_STRIDE << stage);
            if (lane & (1u << stage)) != 0u {
                before = combine(other, before);
            }
            total = combine(total, other);
        }
        before = combine(carry, before);
        carry = combine(carry, total);

        for (var v = 0u; v < VECTORS; v++) {
            if writes && first + v < len() {
                for (var e = 0u; e < WIDTH; e++) {
                    own[v][e] = combine(before, own[v][e]);
                }
                put(row, first + v, own[v]);
            }
        }
    }
}
