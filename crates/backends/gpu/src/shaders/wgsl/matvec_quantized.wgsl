fn unpacked(bits: vec4u) -> vec4f {
    let own = bits & vec4((1u << BITS) - 1u);
    return vec4(level(own.x), level(own.y), level(own.z), level(own.w));
}

fn zeros_of(own: vec4u, k: u32) -> vec4f {
    return vec4(zeros(own.x, k / BLOCK), zeros(own.y, k / BLOCK), zeros(own.z, k / BLOCK), zeros(own.w, k / BLOCK));
}

fn scales_of(own: vec4u, k: u32) -> vec4f {
    return vec4(scales(own.x, k / BLOCK), scales(own.y, k / BLOCK), scales(own.z, k / BLOCK), scales(own.w, k / BLOCK));
}
