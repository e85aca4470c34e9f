// A split's sums are followed by its total and its top.
fn put_partial(head: u32, row: u32, split: u32, column: u32, own: Partial) {
    put(head, row, split, column, own.sum);
    if column == 0u {
        put(head, row, split, value_dim(), own.total);
        put(head, row, split, value_dim() + 1u, own.top);
    }
}
