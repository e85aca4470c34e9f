// Each subgroup takes a quarter of the output tile, in matrices of FRAGMENT by FRAGMENT. There are
// at least four subgroups, whatever size the driver gives them. If there are eight, as on Apple's
// GPUs and on AMD's in wave32, each takes half as many rows. Any more repeat the first ones, since
// these operations allow no branch on the subgroup.

// Keeps the rows aligned, and in different banks.
const PITCH = TILE_K + 8u;

var<workgroup> left_tile: array<f16, SIDE * PITCH>;
var<workgroup> right_tile: array<f16, SIDE * PITCH>;
var<workgroup> output_tile: array<f32, SIDE * SIDE>;

// The scales of the output tile's rows and then its columns, applied to the operands before they
// are rounded.
var<workgroup> line_scales: array<f32, 2u * SIDE>;
// The bits of the largest magnitudes in the left and the right tiles.
var<workgroup> largest: array<atomic<u32>, 2>;
var<workgroup> needs_scales: bool;
// Only through workgroup memory does this count as uniform.
var<workgroup> has_eight_subgroups: bool;

fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

// Whether an operand with this largest magnitude overflows, or loses digits among the subnormals.
fn is_out_of_range(bits: u32) -> bool {
    return bits > bitcast<u32>(65504.0) || (bits != 0u && bits < bitcast<u32>(0x1p-10f));
}

// The power of two that brings the largest finite magnitude of a row or a column to about 2^14.
fn scale_of(corner: vec3u, line: u32) -> f32 {
    var exponent = 0u;
    for (var k = 0u; k < k_len(); k++) {
        let x = select(left_at(corner, line % SIDE, k), right_at(corner, line % SIDE, k), line >= SIDE);
        let own = magnitude(x) >> 23u;
        exponent = max(exponent, select(own, 0u, own == 255u));
    }
    return bitcast<f32>(min(2u * 127u + 14u - exponent, 253u) << 23u);
}

// `total` without the scales of its row and column. Taken one after the other, the first could
// overflow.
fn unscaled(total: f32, row: u32, column: u32) -> f32 {
    let exponent =
        2 * 127 - i32(magnitude(line_scales[row]) >> 23u) - i32(magnitude(line_scales[SIDE + column]) >> 23u);
    let half = exponent / 2;
    return total * bitcast<f32>(u32(half + 127) << 23u) * bitcast<f32>(u32(exponent - half + 127) << 23u);
}

// The first attempt takes the operands as they are. If that must be right at any magnitude, and
// they did not fit, a second one scales each row and column.
fn work(group: u32, thread: u32) {
    let corner = corner_of(group);
    var is_scaled = false;
    if thread < 2u {
        atomicStore(&largest[thread], 0u);
    }
    if thread == 0u {
        has_eight_subgroups = subgroups >= 8u;
    }
    let has_lower_half = !workgroupUniformLoad(&has_eight_subgroups);
    let height = select(SIDE / 4u, SIDE / 2u, has_lower_half);
    let own = vec2(subgroup / 2u * height % SIDE, subgroup % 2u * (SIDE / 2u));
    for (var attempt = 0u; attempt < 2u; attempt++) {
        DECLARE_SUMS
        var seen = vec2u();
        for (var first = 0u; first < k_len(); first += TILE_K) {
            for (var i = thread; i < SIDE * TILE_K; i += THREADS) {
                let l = place_in_tile(i, SIDE, LEFT_K_CONTIGUOUS);
                let r = place_in_tile(i, SIDE, RIGHT_K_CONTIGUOUS);
                var operands = vec2(left_at(corner, l.x, first + l.y), right_at(corner, r.x, first + r.y));
                seen = max(seen, vec2(magnitude(operands.x), magnitude(operands.y)));
                if is_scaled {
                    operands *= vec2(line_scales[l.x], line_scales[SIDE + r.x]);
                }
                left_tile[l.x * PITCH + l.y] = f16(operands.x);
                right_tile[r.x * PITCH + r.y] = f16(operands.y);
            }
            workgroupBarrier();
            for (var k = 0u; k < TILE_K; k += FRAGMENT) {
                LOAD_RIGHT
                ADD_UPPER_PRODUCTS
                if has_lower_half {
                    ADD_LOWER_PRODUCTS
                }
            }
            workgroupBarrier();
        }
        STORE_UPPER_SUMS
        if has_lower_half {
            STORE_LOWER_SUMS
        }
        if !KEEPS_RANGE || attempt == 1u {
            break;
        }
        atomicMax(&largest[0], seen.x);
        atomicMax(&largest[1], seen.y);
        workgroupBarrier();
        if thread == 0u {
            needs_scales = is_out_of_range(atomicLoad(&largest[0])) || is_out_of_range(atomicLoad(&largest[1]));
        }
        if !workgroupUniformLoad(&needs_scales) {
            break;
        }
        for (var line = thread; line < 2u * SIDE; line += THREADS) {
            line_scales[line] = scale_of(corner, line);
        }
        is_scaled = true;
        workgroupBarrier();
    }
    workgroupBarrier();
    for (var i = thread; i < SIDE * SIDE; i += THREADS) {
        var total = output_tile[i];
        if is_scaled {
            total = unscaled(total, i / SIDE, i % SIDE);
        }
        put_at(corner, i / SIDE, i % SIDE, total);
    }
}
