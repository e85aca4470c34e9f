// The gradient with respect to the normalized row.
fn gained_gradient(row: u32, i: u32) -> array<f32, WIDTH> {
    var own = gradient(row, i);
    let gains = gain(row, i);
    for (var e = 0u; e < WIDTH; e++) {
        own[e] *= gains[e];
    }
    return own;
}

fn work_on_row(row: u32, thread: u32, writes: bool) {
    let found = moments(row, thread);
    var sums = vec2f();
    for (var first = 0u; first < len(); first += LANES) {
        let i = first + lane_of(thread);
        if i < len() {
            let own = x(row, i);
            let gradients = gained_gradient(row, i);
            for (var e = 0u; e < WIDTH; e++) {
                sums += gradients[e] * vec2(1.0, own[e] - found.x);
            }
        }
    }
    let elements = f32(len() * WIDTH);
    let shift = select(0.0, sum(thread, sums.x) / elements, CENTERED);
    let slope = sum(thread, sums.y) / elements / found.y;
    let inverse_deviation = inverseSqrt(found.y);
    for (var first = 0u; first < len(); first += LANES) {
        let i = first + lane_of(thread);
        if writes && i < len() {
            var own = x(row, i);
            let gradients = gained_gradient(row, i);
            for (var e = 0u; e < WIDTH; e++) {
                own[e] = (gradients[e] - shift - (own[e] - found.x) * slope) * inverse_deviation;
            }
            put(row, i, own);
        }
    }
}
