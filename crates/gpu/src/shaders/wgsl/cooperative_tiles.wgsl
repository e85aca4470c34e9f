// Each subgroup takes a quarter of the square, in matrices of FRAGMENT by FRAGMENT. There are at least
// four subgroups, whatever their size. Any more repeat the first ones, since these operations allow no branch around them.

// Keeps the rows aligned, and in different banks.
const PITCH = SLAB + 8u;

var<workgroup> left_slab: array<f16, SIDE * PITCH>;
var<workgroup> right_slab: array<f16, SIDE * PITCH>;
var<workgroup> square: array<f32, SIDE * SIDE>;

fn work(group: u32, thread: u32) {
    let corner = corner_of(group);
    let own = vec2(subgroup / 2u % 2u, subgroup % 2u) * (SIDE / 2u);
    DECLARE_SUMS
    for (var first = 0u; first < depth(); first += SLAB) {
        for (var i = thread; i < SIDE * SLAB; i += THREADS) {
            let l = place_in_slab(i, SIDE, LEFT_ALONG_DEPTH);
            let r = place_in_slab(i, SIDE, RIGHT_ALONG_DEPTH);
            left_slab[l.x * PITCH + l.y] = f16(left_at(corner, l.x, first + l.y));
            right_slab[r.x * PITCH + r.y] = f16(right_at(corner, r.x, first + r.y));
        }
        workgroupBarrier();
        for (var k = 0u; k < SLAB; k += FRAGMENT) {
            ADD_PRODUCTS
        }
        workgroupBarrier();
    }
    STORE_SUMS
    workgroupBarrier();
    for (var i = thread; i < SIDE * SIDE; i += THREADS) {
        put_at(corner, i / SIDE, i % SIDE, square[i]);
    }
}
