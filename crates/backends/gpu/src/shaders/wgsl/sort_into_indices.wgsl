fn put_entry(side: u32, row: u32, i: u32, entry: Entry) { put(row, i, vec2(entry[0], 0u)); }
