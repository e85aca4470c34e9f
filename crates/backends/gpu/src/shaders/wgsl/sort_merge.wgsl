// A workgroup makes one chunk, of TILE entries, of the merge of two runs. It finds the part of each
// run that goes into that chunk, and merges the two in workgroup memory.

// The merge path at the start and at the end of the chunk.
var<workgroup> bounds: array<vec2u, 2>;

fn run_entry(row: u32, i: u32) -> Entry { return stored(level() % 2u, row, i); }

// The length of the run that begins with `tile`.
fn run_len(tile: u32) -> u32 {
    return min(min(kept(), TILE << level()), len() - min(tile * TILE, len()));
}

fn work(group: u32, thread: u32) {
    let row = group / chunks() / pairs();
    let left = (group / chunks() % pairs()) << (level() + 1u);
    let right = left + (1u << level());
    let starts = vec2(run_start(left), run_start(right));
    let lens = vec2(run_len(left), run_len(right));
    let first = group % chunks() * TILE;
    let end = min(min(lens.x + lens.y, kept()), first + TILE);
    if first >= end {
        return;
    }
    if thread < 2u {
        bounds[thread] = path_in_runs(row, starts, lens, select(first, end, thread == 1u));
    }
    workgroupBarrier();

    let sources = starts + bounds[0];
    let taken = bounds[1] - bounds[0];
    for (var j = 0u; j < ITEMS; j++) {
        let i = j * THREADS + thread;
        if first + i < end {
            entries[i] = run_entry(row, select(sources.y + i - taken.x, sources.x + i, i < taken.x));
        }
    }
    workgroupBarrier();

    share(thread, merged(vec2(0u, taken.x), taken, min(thread * ITEMS, end - first)));
    for (var i = thread; first + i < end; i += THREADS) {
        put_entry(1u - level() % 2u, row, starts.x + first + i, entries[i]);
    }
}
