// A matmul with too few columns for a tile, such as a depthwise convolution, whose groups are
// adjacent in memory.
fn work_on(i: u32) {
    let column = i % columns();
    let batch = i / columns() % batches();
    let row = i / columns() / batches();
    var total = Sum();
    for (var k = 0u; k < k_len(); k++) {
        total += left(batch, row, k) * right(batch, first_column(row) + column, k);
    }
    put(batch, row, column, finish(batch, row, column, total));
}
