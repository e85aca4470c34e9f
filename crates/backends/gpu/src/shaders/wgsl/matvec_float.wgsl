fn unpacked(bits: vec4u) -> vec4f { return vec4(DECODE(bits.x), DECODE(bits.y), DECODE(bits.z), DECODE(bits.w)); }
fn zeros_of(own: vec4u, k: u32) -> vec4f { return vec4(0.0); }
fn scales_of(own: vec4u, k: u32) -> vec4f { return vec4(1.0); }
