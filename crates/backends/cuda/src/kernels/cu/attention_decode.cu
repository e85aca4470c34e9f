// Attention for sequences with few queries, split over the keys.
//
// A block takes a few rows of one sequence. Runs of 16 keys are dealt out in turn to the warps of
// `splits()` such blocks, so a warp knows its first run before it knows the sequence's length, and
// loads that page's entry together with the offsets. Warps work alone. Their partial results are
// merged in the block, and then by the last block to finish, always in the same order.
//
// Each warp has WARP_BYTES of shared memory, in which it leaves its partial results.

// A warp's work, on tensor cores or in float32: one of two files defines it.
template <class Problem> struct DecodeWarp;

// What some of the keys give for two columns of a row.
struct alignas(16) Partial {
    f32 maximum;
    f32 total;
    f32 sums[2];
};

// The distance between rows of a warp's partial results. Four more put two rows in different banks.
template <class Problem> constexpr u32 PARTIAL_PITCH = (Problem::VALUE_DIM + 15) / 16 * 8 + 4;

// Merges `count` partial results that are `stride` apart, with BATCH loads in flight.
template <class Problem, u32 BATCH>
DEVICE Partial merge_partials(const Partial* partials, u32 stride, u32 count) {
    Partial merged = {LOWEST_SCORE, 0.0f, {0.0f, 0.0f}};
    for (u32 first = 0; first < count; first += BATCH) {
        Partial batch[BATCH + 1];
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            batch[i] = {LOWEST_SCORE, 0.0f, {0.0f, 0.0f}};
            if (first + i < count) {
                batch[i] = partials[(first + i) * stride];
            }
        }
        batch[BATCH] = merged;
        merged = {merged.maximum, 0.0f, {0.0f, 0.0f}};
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            merged.maximum = fmaxf(merged.maximum, batch[i].maximum);
        }
        UNROLL for (u32 i = 0; i <= BATCH; i++) {
            const f32 correction = Scoring<Problem>::correction(batch[i].maximum, merged.maximum);
            merged.total = fmaf(batch[i].total, correction, merged.total);
            merged.sums[0] = fmaf(batch[i].sums[0], correction, merged.sums[0]);
            merged.sums[1] = fmaf(batch[i].sums[1], correction, merged.sums[1]);
        }
    }
    return merged;
}

// Whether this block is the last of `count` to arrive at `counter`, which is then zero again. The
// last block sees what the others wrote before they arrived.
DEVICE bool is_last_to_arrive(u32* counter, u32 count, u32 thread) {
    __syncthreads();
    bool is_last = false;
    if (thread == 0) {
        __threadfence();
        is_last = atomicAdd(counter, 1u) + 1 == count;
        if (is_last) {
            __threadfence();
            *counter = 0;
        }
    }
    return __syncthreads_or(is_last);
}

template <class Problem>
DEVICE void decode_attention(const Problem& problem, u32 block, u32 thread) {
    constexpr u32 GROUP = Problem::GROUP;
    constexpr u32 WARPS = Problem::WARPS;
    constexpr u32 QUERIES = DecodeWarp<Problem>::ROWS / GROUP;
    constexpr u32 PAIRS = Problem::VALUE_DIM / 2;

    const u32 warp = warp_of(thread);
    const u32 group = block % problem.groups();
    const u32 query = block / problem.groups() % problem.queries();
    const u32 split = block / problem.groups() / problem.queries();
    const u32 start = 16 * (split * WARPS + warp);

    // Usually each sequence has one query, and then no load waits for a search.
    const u32 guess = min(query, problem.sequences() - 1);
    auto entry = page_entry(problem, guess, start);
    Sequence<Problem> sequence(problem, guess, group);
    if (query - sequence.first_query >= sequence.queries) {
        const auto offset = [&](u32 index) { return problem.query_offset(index); };
        sequence.select(find_sequence(problem, query, offset));
        entry = page_entry(problem, sequence.index, start);
    }
    // There are blocks for every query, but those of one query take the next few as well.
    const u32 position = query - sequence.first_query;
    const u32 first_row = position * GROUP;
    const u32 row_count = min(QUERIES * GROUP, sequence.rows() - first_row);
    const u32 keys = sequence.visible(first_row + row_count - 1);
    const u32 spans = (keys + 16 * WARPS - 1) / (16 * WARPS);
    const u32 splits = keys <= Problem::UNSPLIT_KEYS ? 1 : min(spans, problem.splits());
    // The last block has the least to do, and the tables are in its cache by now.
    problem.check_tables(gridDim.x - 1 - block, thread);
    if (position >= sequence.queries || position % QUERIES != 0 || split >= splits) {
        return;
    }

    const u32 stride = 16 * WARPS * splits;
    const auto next_run = [&](u32 first) {
        const auto run = sequence.run(first, entry);
        entry = page_entry(problem, sequence.index, first + stride);
        return run;
    };
    const DecodeWarp<Problem> work = {sequence, first_row, row_count, warp, thread % 32};
    work.attend(start, stride, keys, next_run);
    __syncthreads();

    // The scratch memory is `[groups, queries, GROUP, splits(), PAIRS]`.
    const u32 task = group * problem.queries() + query;
    const auto in_scratch = [&](u32 item) {
        const u32 row = task * GROUP + item / PAIRS;
        return (Partial*)problem.scratch_address() + row * problem.splits() * PAIRS + item % PAIRS;
    };
    const auto write = [&](u32 item, Partial result) {
        const Token to = sequence.token(first_row + item / PAIRS);
        const Normalizer<Problem> normalize(problem, result.total);
        problem.put(to.head, to.row, item % PAIRS,
                    {{normalize(result.sums[0]), normalize(result.sums[1])}});
    };
    for (u32 item = thread; item < row_count * PAIRS; item += 32 * WARPS) {
        const u32 place = item / PAIRS * PARTIAL_PITCH<Problem> + item % PAIRS;
        const Partial merged = merge_partials<Problem, WARPS>(
            (Partial*)dynamic_shared() + place, Problem::WARP_BYTES / sizeof(Partial), WARPS);
        if (splits == 1) {
            write(item, merged);
        } else {
            in_scratch(item)[split * PAIRS] = merged;
        }
    }
    if (splits > 1 && is_last_to_arrive((u32*)problem.counter_address(task), splits, thread)) {
        for (u32 item = thread; item < row_count * PAIRS; item += 32 * WARPS) {
            write(item, merge_partials<Problem, 16>(in_scratch(item), PAIRS, splits));
        }
    }
}
