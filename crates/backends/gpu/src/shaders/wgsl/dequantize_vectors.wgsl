fn work_on(i: u32) {
    let bytes = codes(i);
    let block = i / VECTORS_PER_BLOCK;
    let zero = zeros(block);
    let scale = scales(block);
    var own: array<f32, WIDTH>;
    for (var e = 0u; e < WIDTH; e++) {
        own[e] = (level(extractBits(bytes[e * BITS / 8u], e * BITS % 8u, BITS)) - zero) * scale;
    }
    put(i, own);
}
