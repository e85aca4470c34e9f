// The same numbers as on the CPU.
fn split_mix(state: u64, index: u64) -> u64 {
    var x = state + (index + 1lu) * 0x9e3779b97f4a7c15lu;
    x = (x ^ (x >> 30u)) * 0xbf58476d1ce4e5b9lu;
    x = (x ^ (x >> 27u)) * 0x94d049bb133111eblu;
    return x ^ (x >> 31u);
}

fn work_on(i: u32) {
    let stream = split_mix(split_mix(0lu, bitcast<u64>(seed())), bitcast<u64>(counter()));
    put(i, f32(u32(split_mix(stream, u64(i)) >> 40u)) / 16777216.0);
}
