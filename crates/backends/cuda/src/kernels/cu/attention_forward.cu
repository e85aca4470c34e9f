// Flash attention. A block takes a tile of the rows of one sequence through their keys, and each of
// its WARPS warps keeps the sums of 16 M rows in registers.
//
// Shared memory holds the queries of each warp, and then the stages of keys and values.

template <class Problem> DEVICE void flash_attention(const Problem& problem, u32 block, u32 thread) {
    constexpr u32 M = Problem::M;
    constexpr u32 ROWS = 16 * M * Problem::WARPS;
    constexpr u32 COLUMNS = 2 * Tile<Problem::VALUE_DIM>::STEPS;
    // The results take the place of the queries.
    constexpr u32 WIDER_DIM =
        Problem::HEAD_DIM > Problem::VALUE_DIM ? Problem::HEAD_DIM : Problem::VALUE_DIM;
    constexpr u32 WARP_BYTES = 16 * M * Tile<WIDER_DIM>::PITCH;

    problem.check_tables(block, thread);
    const u32 warp = warp_of(thread);
    const BlockPlace place = place_block(block, problem.tiles(), problem.groups());
    const u32 tile = Problem::CAUSAL ? problem.tiles() - 1 - place.tile : place.tile;
    // This leaves enough tiles for each sequence, and can be searched.
    const auto first_tile = [&](u32 index) {
        return problem.query_offset(index) * Problem::GROUP / ROWS + index;
    };
    const Sequence<Problem> sequence(problem, find_sequence(problem, tile, first_tile), place.group);
    const u32 first_row = (tile - first_tile(sequence.index)) * ROWS;
    if (first_row >= sequence.rows()) {
        return;
    }

    u8* const own = dynamic_shared() + warp * WARP_BYTES;
    u8* const stages = dynamic_shared() + Problem::WARPS * WARP_BYTES;
    QueryRows<Problem, M> rows(sequence, first_row + 16 * M * warp, thread % 32, {own});
    f32 sums[M][COLUMNS][4] = {};
    rows.copy_queries();
    rows.stream_keys(
        stages, sequence.visible(first_row + ROWS - 1), warp,
        [&] { rows.queries.prepare(rows.lane); },
        [&](auto shape, u32 first, auto stage) { rows.attend(shape, first, stage, sums); });

    UNROLL for (u32 i = 0; i < 2 * M; i++) {
        const Normalizer<Problem> normalize(problem, row_sum(rows.totals[i / 2][i % 2]));
        UNROLL for (u32 column = 0; column < 2 * COLUMNS; column++) {
            f32& sum = sums[i / 2][column / 2][i % 2 * 2 + column % 2];
            sum = normalize(sum);
        }
    }
    rows.write(Tile<Problem::VALUE_DIM>{own}, sums);
}
