// An element's index, and then its key, which ascends in the wanted order. The key's low word is
// word 1, and its high word the last.
alias Entry = array<u32, WORDS>;

const TILE = THREADS * ITEMS;

var<workgroup> entries: array<Entry, TILE>;

fn tile_entry(row: u32, i: u32) -> Entry { return entries[i]; }

fn precedes(a: Entry, b: Entry) -> bool {
    return (a[WORDS - 1u] < b[WORDS - 1u]) | ((a[WORDS - 1u] == b[WORDS - 1u]) & (a[1] < b[1]));
}

// Where the run that begins with a row's `tile` is stored.
fn run_start(tile: u32) -> u32 { return tile * min(kept(), TILE); }

// ITEMS entries, from `rank` on, of the merge of two runs in `entries`. Those past its end are
// arbitrary.
fn merged(starts: vec2u, lens: vec2u, rank: u32) -> array<Entry, ITEMS> {
    let ends = starts + lens;
    var at = starts + path_in_tile(0u, starts, lens, rank);
    var left = entries[min(at.x, TILE - 1u)];
    var right = entries[min(at.y, TILE - 1u)];
    var result: array<Entry, ITEMS>;
    for (var j = 0u; j < ITEMS; j++) {
        let takes_right = (at.y < ends.y) & ((at.x >= ends.x) | precedes(right, left));
        at += vec2(u32(!takes_right), u32(takes_right));
        let next = entries[min(select(at.x, at.y, takes_right), TILE - 1u)];
        if takes_right {
            result[j] = right;
            right = next;
        } else {
            result[j] = left;
            left = next;
        }
    }
    return result;
}

// Replaces `entries` by each thread's `own`, once all have finished reading them.
fn share(thread: u32, own: array<Entry, ITEMS>) {
    workgroupBarrier();
    for (var j = 0u; j < ITEMS; j++) {
        entries[thread * ITEMS + j] = own[j];
    }
    workgroupBarrier();
}
