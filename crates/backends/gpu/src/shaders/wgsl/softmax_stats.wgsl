// The maximum of a row, and the sum of `exp(x - maximum)` over it.
fn softmax_stats(row: u32, thread: u32) -> vec2f {
    var top = -infinity();
    for (var i = lane_of(thread); i < len(); i += LANES) {
        let own = x(row, i);
        for (var e = 0u; e < WIDTH; e++) {
            top = max(top, own[e]);
        }
    }
    top = largest(thread, top);
    var partial = 0.0;
    for (var i = lane_of(thread); i < len(); i += LANES) {
        let own = x(row, i);
        for (var e = 0u; e < WIDTH; e++) {
            partial += exp_nonpositive(own[e] - top);
        }
    }
    return vec2(top, sum(thread, partial));
}
