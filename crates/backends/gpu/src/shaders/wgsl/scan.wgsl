fn work_on(row: u32) {
    var so_far = identity();
    for (var i = 0u; i < len(); i++) {
        so_far = combine(so_far, x(row, i));
        put(row, i, so_far);
    }
}
