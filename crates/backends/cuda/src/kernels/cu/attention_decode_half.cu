// A warp's part of decode attention on tensor cores. It copies runs of keys through STAGES stages
// of its own. The block's queries follow the last warp's shared memory.

template <class Problem> struct DecodeWarp {
    static constexpr u32 ROWS = 16;

    const Sequence<Problem>& sequence;
    u32 first_row;
    u32 row_count;
    u32 warp;
    u32 lane;

    // Takes the runs from the key `start` to `end`, which `next_run` locates in order.
    template <class NextRun>
    DEVICE void attend(u32 start, u32 stride, u32 end, NextRun next_run) const {
        constexpr u32 STAGES = Problem::STAGES;
        constexpr u32 COLUMNS = 2 * Tile<Problem::VALUE_DIM>::STEPS;

        u8* const own = dynamic_shared() + warp * Problem::WARP_BYTES;
        u8* const query_tile = dynamic_shared() + Problem::WARPS * Problem::WARP_BYTES;
        QueryRows<Problem, 1> rows(sequence, first_row, lane, {query_tile});
        if (warp == Problem::WARPS - 1) {
            rows.copy_queries();
        }
        commit_copies();

        const auto fill = [&](u32 first, u32 index) {
            if (first < end) {
                sequence.copy_keys(Stage<Problem, 16>::at(own, index), next_run(first), lane);
            }
            commit_copies();
        };
        UNROLL for (u32 index = 0; index < STAGES; index++) {
            fill(start + index * stride, index);
        }
        wait_for_copies<STAGES>();
        __syncthreads();
        rows.queries.prepare(lane);

        f32 sums[1][COLUMNS][4] = {};
        u32 index = 0;
        for (u32 first = start; first < end; first += stride) {
            wait_for_copies<STAGES - 1>();
            __syncwarp();
            rows.attend(StepShape<16, true>(), first, Stage<Problem, 16>::at(own, index), sums);
            __syncwarp();
            fill(first + STAGES * stride, index);
            index = index + 1 == STAGES ? 0 : index + 1;
        }

        UNROLL for (u32 half = 0; half < 2; half++) {
            const u32 row = fragment_row(lane, 0, half);
            const f32 total = row_sum(rows.totals[0][half]);
            Partial* const partials = (Partial*)own + row * PARTIAL_PITCH<Problem>;
            if (row < row_count) {
                UNROLL for (u32 n = 0; n < COLUMNS; n++) {
                    const f32* pair = &sums[0][n][2 * half];
                    const Partial partial = {rows.maxima[0][half], total, {pair[0], pair[1]}};
                    partials[fragment_column(lane, n, 0) / 2] = partial;
                }
            }
        }
    }
};
