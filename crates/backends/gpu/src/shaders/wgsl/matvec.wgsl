// One row times four columns, as in decode, where reading the weights takes all the time. The
// threads read neighbouring vectors of each column. A vector has WIDTH words of PER_WORD weights,
// and lies in one block of a quantized weight.

const PER_VECTOR = WIDTH * PER_WORD;

fn lane_of(thread: u32) -> u32 { return thread; }

fn work(group: u32, thread: u32) {
    // The rows come first, so that the later ones find the weights in the cache.
    let row = group % rows();
    let first = group / rows() * 4u;
    let own = first_column(row) + min(first + vec4(0u, 1u, 2u, 3u), vec4(columns() - 1u));
    var sums = vec4f();
    for (var i = thread; i * PER_VECTOR < k_len(); i += THREADS) {
        let a = packed(own.x, i);
        let b = packed(own.y, i);
        let c = packed(own.z, i);
        let d = packed(own.w, i);
        let zero = zeros_of(own, i * PER_VECTOR);
        var part = vec4f();
        for (var word = 0u; word < WIDTH; word++) {
            let bits = vec4(a[word], b[word], c[word], d[word]);
            for (var place = 0u; place < PER_WORD; place++) {
                let k = i * PER_VECTOR + word * PER_WORD + place;
                let activation = select(0.0, stored_left(0u, row, min(k, k_len() - 1u)), k < k_len());
                part += activation * (unpacked(bits >> vec4(place * (32u / PER_WORD))) - zero);
            }
        }
        sums += part * scales_of(own, i * PER_VECTOR);
    }
    sums = sum(thread, sums);
    if thread < 4u && first + thread < columns() {
        put(0u, row, first + thread, finish(0u, row, first + thread, sums[thread]));
    }
}
