// Each thread keeps eight rows by four columns in registers.

alias Quad = vec4<Sum>;
const QUADS = SIDE / 4u;
// One more, so that the entries of a column fall into different banks.
const PITCH = QUADS + 1u;

var<workgroup> left_slab: array<Quad, SLAB * PITCH>;
var<workgroup> right_slab: array<Quad, SLAB * PITCH>;

struct Square { a: Quad, b: Quad, c: Quad, d: Quad }

fn with_products(sums: Square, l: Quad, r: Quad) -> Square {
    return Square(sums.a + l.x * r, sums.b + l.y * r, sums.c + l.z * r, sums.d + l.w * r);
}

fn work(group: u32, thread: u32) {
    let corner = corner_of(group);
    let own = vec2(thread / QUADS * 2u, thread % QUADS);
    var upper = Square();
    var lower = Square();
    for (var first = 0u; first < depth(); first += SLAB) {
        for (var turn = 0u; turn < SLAB * QUADS / THREADS; turn++) {
            let l = place_in_slab(turn * THREADS + thread, QUADS, LEFT_ALONG_DEPTH);
            let r = place_in_slab(turn * THREADS + thread, QUADS, RIGHT_ALONG_DEPTH);
            let row = 4u * l.x + vec4(0u, 1u, 2u, 3u);
            let column = 4u * r.x + vec4(0u, 1u, 2u, 3u);
            left_slab[l.y * PITCH + l.x] = Quad(
                left_at(corner, row.x, first + l.y), left_at(corner, row.y, first + l.y),
                left_at(corner, row.z, first + l.y), left_at(corner, row.w, first + l.y),
            );
            right_slab[r.y * PITCH + r.x] = Quad(
                right_at(corner, column.x, first + r.y), right_at(corner, column.y, first + r.y),
                right_at(corner, column.z, first + r.y), right_at(corner, column.w, first + r.y),
            );
        }
        workgroupBarrier();
        for (var k = 0u; k < SLAB; k++) {
            let r = right_slab[k * PITCH + own.y];
            upper = with_products(upper, left_slab[k * PITCH + own.x], r);
            lower = with_products(lower, left_slab[k * PITCH + own.x + 1u], r);
        }
        workgroupBarrier();
    }
    // A loop, so that the epilogue's code exists once.
    var sums = array(upper.a, upper.b, upper.c, upper.d, lower.a, lower.b, lower.c, lower.d);
    for (var i = 0u; i < 32u; i++) {
        put_at(corner, 4u * own.x + i / 4u, 4u * own.y + i % 4u, sums[i / 4u][i % 4u]);
    }
}
