// The loops over a row start at 0 in all lanes, so that they have a fixed count and are unrolled.

// The mean of a row, or 0 unless CENTERED; and its mean square about that, plus the epsilon.
fn moments(row: u32, thread: u32) -> vec2f {
    let elements = f32(len() * WIDTH);
    var mean = 0.0;
    if CENTERED {
        for (var first = 0u; first < len(); first += LANES) {
            let i = first + lane_of(thread);
            if i < len() {
                let own = x(row, i);
                for (var e = 0u; e < WIDTH; e++) {
                    mean += own[e];
                }
            }
        }
        mean = sum(thread, mean) / elements;
    }
    var squares = 0.0;
    for (var first = 0u; first < len(); first += LANES) {
        let i = first + lane_of(thread);
        if i < len() {
            let own = x(row, i);
            for (var e = 0u; e < WIDTH; e++) {
                let deviation = own[e] - mean;
                squares += deviation * deviation;
            }
        }
    }
    return vec2(mean, sum(thread, squares) / elements + epsilon());
}
