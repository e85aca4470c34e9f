fn work_on_row(row: u32, thread: u32, writes: bool) {
    let found = moments(row, thread);
    let inverse_deviation = inverseSqrt(found.y);
    for (var first = 0u; first < len(); first += LANES) {
        let i = first + lane_of(thread);
        if writes && i < len() {
            var own = x(row, i);
            let gains = gain(row, i);
            let biases = bias(row, i);
            for (var e = 0u; e < WIDTH; e++) {
                own[e] = (own[e] - found.x) * inverse_deviation * gains[e] + biases[e];
            }
            put(row, i, own);
        }
    }
}
