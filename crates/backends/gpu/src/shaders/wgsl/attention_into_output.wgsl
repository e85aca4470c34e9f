fn put_partial(head: u32, row: u32, split: u32, column: u32, own: Partial) {
    put(head, row, column, normalized(own));
}
