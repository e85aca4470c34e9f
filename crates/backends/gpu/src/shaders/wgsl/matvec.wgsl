// One row times four columns, as in decode, where reading the weights takes all the time. The
// threads read neighbouring words of each column, and each word holds PER_WORD weights.

fn lane_of(thread: u32) -> u32 { return thread; }

fn work(group: u32, thread: u32) {
    // The rows come first, so that the later ones find the weights in the cache.
    let row = group % rows();
    let first = group / rows() * 4u;
    let own = min(first + vec4(0u, 1u, 2u, 3u), vec4(columns() - 1u));
    var sums = vec4f();
    for (var word = thread; word * PER_WORD < k_len(); word += THREADS) {
        let bits = vec4(packed(own.x, word), packed(own.y, word), packed(own.z, word), packed(own.w, word));
        let zero = zeros_of(own, word * PER_WORD);
        var part = vec4f();
        for (var place = 0u; place < PER_WORD; place++) {
            let k = word * PER_WORD + place;
            let activation = select(0.0, stored_left(0u, row, min(k, k_len() - 1u)), k < k_len());
            part += activation * (unpacked(bits >> vec4(place * (32u / PER_WORD))) - zero);
        }
        sums += part * scales_of(own, word * PER_WORD);
    }
    sums = sum(thread, sums);
    if thread < 4u && first + thread < columns() {
        put(0u, row, first + thread, finish(0u, row, first + thread, sums[thread]));
    }
}
