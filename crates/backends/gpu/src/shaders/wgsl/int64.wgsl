fn from_int64(bits: vec2u) -> i64 { return bitcast<i64>(u64(bits.x) | (u64(bits.y) << 32u)); }
fn to_int64(x: i64) -> vec2u { return vec2(u32(bitcast<u64>(x)), u32(bitcast<u64>(x) >> 32u)); }
