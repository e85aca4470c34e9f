// A product with too few columns for a tile, such as a depthwise convolution. The groups of that
// are neighbours in memory.
fn work_on(i: u32) {
    let column = i % columns();
    let batch = i / columns() % batches();
    let row = i / columns() / batches();
    var total = Sum();
    for (var k = 0u; k < depth(); k++) {
        total += left(batch, row, k) * right(batch, column, k);
    }
    put(batch, row, column, finish(batch, row, column, total));
}
