fn query_offset(sequence: u32) -> u32 { return sequence * queries(); }
fn key_offset(sequence: u32) -> u32 { return sequence * keys(); }
fn check_tables(group: u32, thread: u32) {}
