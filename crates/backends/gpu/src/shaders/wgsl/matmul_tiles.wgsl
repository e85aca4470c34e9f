// A workgroup computes a square output tile, from shared-memory tiles of both operands that span
// TILE_K of K.

// The batch, first row and first column of a workgroup's output tile.
fn corner_of(group: u32) -> vec3u {
    let across = (columns() + SIDE - 1u) / SIDE;
    let down = (rows() + SIDE - 1u) / SIDE;
    return vec3(group / across / down, group / across % down * SIDE, group % across * SIDE);
}

// Reads past K give zeros. Reads past the last row or column repeat it, and their results are never
// written.
fn left_at(corner: vec3u, row: u32, k: u32) -> Sum {
    return select(Sum(), left(corner.x, min(corner.y + row, rows() - 1u), min(k, k_len() - 1u)), k < k_len());
}

fn right_at(corner: vec3u, column: u32, k: u32) -> Sum {
    return select(Sum(), right(corner.x, min(corner.z + column, columns() - 1u), min(k, k_len() - 1u)), k < k_len());
}

// Item `i` of a tile that is `width` wide, as its position across and along K. Adjacent items are
// adjacent in memory.
fn place_in_tile(i: u32, width: u32, is_k_contiguous: bool) -> vec2u {
    return select(vec2(i % width, i / width), vec2(i / TILE_K, i % TILE_K), is_k_contiguous);
}

fn put_at(corner: vec3u, row: u32, column: u32, total: Sum) {
    let at = corner + vec3(0u, row, column);
    if at.y < rows() && at.z < columns() {
        put(at.x, at.y, at.z, finish(at.x, at.y, at.z, total));
    }
}
