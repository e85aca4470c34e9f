// A workgroup computes a square of SIDE results, from slabs of both factors that are SLAB deep.

// Its batch, first row and first column.
fn corner_of(group: u32) -> vec3u {
    let across = (columns() + SIDE - 1u) / SIDE;
    let down = (rows() + SIDE - 1u) / SIDE;
    return vec3(group / across / down, group / across % down * SIDE, group % across * SIDE);
}

// Beyond the depth there are zeros. Beyond the last row or column is more of that, which is never
// written.
fn left_at(corner: vec3u, row: u32, k: u32) -> Sum {
    return select(Sum(), left(corner.x, min(corner.y + row, rows() - 1u), min(k, depth() - 1u)), k < depth());
}

fn right_at(corner: vec3u, column: u32, k: u32) -> Sum {
    return select(Sum(), right(corner.x, min(corner.z + column, columns() - 1u), min(k, depth() - 1u)), k < depth());
}

// Item `i` of a slab that is `width` wide, as its place across and along the depth. Neighbours are
// so in memory too.
fn place_in_slab(i: u32, width: u32, lies_along_depth: bool) -> vec2u {
    return select(vec2(i % width, i / width), vec2(i / SLAB, i % SLAB), lies_along_depth);
}

fn put_at(corner: vec3u, row: u32, column: u32, total: Sum) {
    let at = corner + vec3(0u, row, column);
    if at.y < rows() && at.z < columns() {
        put(at.x, at.y, at.z, finish(at.x, at.y, at.z, total));
    }
}
