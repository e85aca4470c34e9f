// Codes of 5 or 6 bits, whose upper four bits and lower bits lie apart in a group.

const LOWER_BITS = BITS - 4u;
const GROUP = 32u / LOWER_BITS;

fn work_on(i: u32) {
    let start = i / GROUP * (GROUP / 2u + 4u);
    let index = i % GROUP;
    let upper = extractBits(codes(start + index / 2u), index % 2u * 4u, 4u);
    let field = index / 8u * 2u + index % 2u;
    let lower = extractBits(codes(start + GROUP / 2u + index % 8u / 2u), field * LOWER_BITS, LOWER_BITS);
    put(i, (level((upper << LOWER_BITS) | lower) - zeros(i / BLOCK)) * scales(i / BLOCK));
}
