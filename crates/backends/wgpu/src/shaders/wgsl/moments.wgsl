// The mean of a row, or 0 unless CENTERED; and its mean square about that, plus the epsilon.
fn moments(row: u32, thread: u32) -> vec2f {
    var mean = 0.0;
    if CENTERED {
        for (var i = lane_of(thread); i < len(); i += LANES) {
            mean += x(row, i);
        }
        mean = sum(thread, mean) / f32(len());
    }
    var squares = 0.0;
    for (var i = lane_of(thread); i < len(); i += LANES) {
        let deviation = x(row, i) - mean;
        squares += deviation * deviation;
    }
    return vec2(mean, sum(thread, squares) / f32(len()) + epsilon());
}
