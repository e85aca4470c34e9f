fn work_on_row(row: u32, thread: u32, writes: bool) {
    let found = moments(row, thread);
    var sums = vec2f();
    for (var i = lane_of(thread); i < len(); i += LANES) {
        sums += gradient(row, i) * gain(row, i) * vec2(1.0, x(row, i) - found.x);
    }
    let shift = select(0.0, sum(thread, sums.x) / f32(len()), CENTERED);
    let slope = sum(thread, sums.y) / f32(len()) / found.y;
    for (var i = lane_of(thread); writes && i < len(); i += LANES) {
        put(row, i, (gradient(row, i) * gain(row, i) - shift - (x(row, i) - found.x) * slope) * inverseSqrt(found.y));
    }
}
