fn dequantized(row: u32, k: u32) -> f32 {
    let place = k % BLOCK * BITS;
    let code = extractBits(codes(row, k / BLOCK, place / 8u), place % 8u, BITS);
    return (level(code) - zeros(row, k / BLOCK)) * scales(row, k / BLOCK);
}
