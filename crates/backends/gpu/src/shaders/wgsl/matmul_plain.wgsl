// Each thread keeps eight rows by four columns in registers.

alias Quad = vec4<Sum>;
const QUADS = SIDE / 4u;
// One more, so that the entries of a column fall into different banks.
const PITCH = QUADS + 1u;

var<workgroup> left_tile: array<Quad, TILE_K * PITCH>;
var<workgroup> right_tile: array<Quad, TILE_K * PITCH>;

struct Accumulators { a: Quad, b: Quad, c: Quad, d: Quad }

fn with_products(sums: Accumulators, l: Quad, r: Quad) -> Accumulators {
    return Accumulators(sums.a + l.x * r, sums.b + l.y * r, sums.c + l.z * r, sums.d + l.w * r);
}

fn work(group: u32, thread: u32) {
    let corner = corner_of(group);
    let own = vec2(thread / QUADS * 2u, thread % QUADS);
    var upper = Accumulators();
    var lower = Accumulators();
    for (var first = 0u; first < k_len(); first += TILE_K) {
        for (var j = 0u; j < TILE_K * QUADS / THREADS; j++) {
            let l = place_in_tile(j * THREADS + thread, QUADS, LEFT_K_CONTIGUOUS);
            let r = place_in_tile(j * THREADS + thread, QUADS, RIGHT_K_CONTIGUOUS);
            let row = 4u * l.x + vec4(0u, 1u, 2u, 3u);
            let column = 4u * r.x + vec4(0u, 1u, 2u, 3u);
            left_tile[l.y * PITCH + l.x] = Quad(
                left_at(corner, row.x, first + l.y), left_at(corner, row.y, first + l.y),
                left_at(corner, row.z, first + l.y), left_at(corner, row.w, first + l.y),
            );
            right_tile[r.y * PITCH + r.x] = Quad(
                right_at(corner, column.x, first + r.y), right_at(corner, column.y, first + r.y),
                right_at(corner, column.z, first + r.y), right_at(corner, column.w, first + r.y),
            );
        }
        workgroupBarrier();
        for (var k = 0u; k < TILE_K; k++) {
            let r = right_tile[k * PITCH + own.y];
            upper = with_products(upper, left_tile[k * PITCH + own.x], r);
            lower = with_products(lower, left_tile[k * PITCH + own.x + 1u], r);
        }
        workgroupBarrier();
    }
    // A loop, so that the epilogue's code exists once.
    var sums = array(upper.a, upper.b, upper.c, upper.d, lower.a, lower.b, lower.c, lower.d);
    for (var i = 0u; i < 32u; i++) {
        put_at(corner, 4u * own.x + i / 4u, 4u * own.y + i % 4u, sums[i / 4u][i % 4u]);
    }
}
