fn put_entry(side: u32, row: u32, i: u32, entry: Entry) { put(side, row, i, entry); }
