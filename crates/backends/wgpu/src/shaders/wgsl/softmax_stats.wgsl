// The maximum of a row, and the sum of `exp(x - maximum)` over it.
fn softmax_stats(row: u32, thread: u32) -> vec2f {
    var top = -infinity();
    for (var i = lane_of(thread); i < len(); i += LANES) {
        top = max(top, x(row, i));
    }
    top = largest(thread, top);
    var own = 0.0;
    for (var i = lane_of(thread); i < len(); i += LANES) {
        own += exp_nonpositive(x(row, i) - top);
    }
    return vec2(top, sum(thread, own));
}
