fn first_column(row: u32) -> u32 {
    return min(entry_of(group_of(row), matrices()), matrices() - 1u) * columns();
}
