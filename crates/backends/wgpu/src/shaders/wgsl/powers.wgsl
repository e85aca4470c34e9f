// The largest element of a row, and the sum of e to the power of each less that.
fn powers(row: u32, thread: u32) -> vec2f {
    var top = -infinity();
    for (var i = lane_of(thread); i < len(); i += LANES) {
        top = max(top, x(row, i));
    }
    top = largest(thread, top);
    var own = 0.0;
    for (var i = lane_of(thread); i < len(); i += LANES) {
        own += fade(x(row, i) - top);
    }
    return vec2(top, sum(thread, own));
}
