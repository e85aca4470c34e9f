// The gradient of dense attention, in two launches, so that each result has one writer.
//
// In the first, a block takes a tile of queries through the keys twice: for the statistics of the
// softmax, which it leaves in scratch memory, and then for the gradient of the queries. In the
// second, a block takes a tile of keys through the queries, with transposed scores, for the
// gradients of the keys and values. GROUP is 1.
//
// Shared memory holds the block's own tokens, and then the stages of the others.

// What the gradient needs to know of a query's softmax.
struct alignas(16) RowStatistics {
    f32 maximum;
    // The reciprocal of the sum of the weights. For an empty row it is the row's result.
    f32 normalizer;
    // The mean of the gradients of the weights, under the weights.
    f32 mean;
};

// Replaces a score by its normalized weight, and the gradient of that weight by the gradient of the
// score. The latter still lacks the scale.
template <class Problem>
DEVICE void differentiate_softmax(const Problem& problem, RowStatistics row, f32& score,
                                  f32& gradient) {
    const bool is_replaced = Problem::HAS_BIAS && Problem::MASKING && score < MASKED_SCORE;
    const f32 weight = Scoring<Problem>{problem.scale()}.weight(score, row.maximum);
    score = weight * row.normalizer;
    if (!Problem::EMPTY_IS_NAN) {
        // This turns a NaN into zero, and the multiplication does it for free.
        score = fminf(fmaxf(score, 0.0f), 1.0f);
    }
    gradient = is_replaced ? 0.0f : score * (gradient - row.mean);
}

// A warp starts to copy 16 rows of the gradient of the result.
template <class Problem>
DEVICE void copy_gradient(const Problem& problem, Tile<Problem::VALUE_DIM> tile, u32 head,
                          u32 first, u32 lane) {
    tile.copy_rows(saturating_sub(problem.queries(), first), lane,
                   [&](u32 row) { return problem.gradient_address(head, first + row, 0); });
}

template <class Problem>
DEVICE RowStatistics* statistics_of(const Problem& problem, u32 head, u32 row) {
    return (RowStatistics*)problem.scratch_address() + head * problem.queries() + row;
}

template <class Problem>
DEVICE void attention_query_gradient(const Problem& problem, u32 block, u32 thread) {
    constexpr u32 M = Problem::M;
    constexpr u32 ROWS = 16 * M * Problem::WARPS;
    constexpr u32 COLUMNS = 2 * Tile<Problem::HEAD_DIM>::STEPS;
    const typename Problem::Half type;

    const u32 warp = warp_of(thread);
    const u32 lane = thread % 32;
    const BlockPlace place = place_block(block, problem.tiles(), problem.groups());
    const u32 first_row = (Problem::CAUSAL ? problem.tiles() - 1 - place.tile : place.tile) * ROWS;
    const Sequence<Problem> sequence(problem, 0, place.group);
    const u32 keys = sequence.visible(first_row + ROWS - 1);

    const auto own = Stage<Problem, ROWS>::at(dynamic_shared(), 0).from(16 * M * warp);
    u8* const stages = dynamic_shared() + Stage<Problem, ROWS>::BYTES;
    QueryRows<Problem, M> rows(sequence, first_row + 16 * M * warp, lane, own.left);
    LeftOperand<Problem::VALUE_DIM, M, Problem::IS_RESIDENT> result_gradient;
    result_gradient.tile = own.right;
    rows.copy_queries();
    UNROLL for (u32 m = 0; m < M; m++) {
        copy_gradient(problem, own.right.from(16 * m), place.group, rows.first_row + 16 * m, lane);
    }

    f32 means[M][2] = {};
    const auto prepare = [&] {
        rows.queries.prepare(lane);
        result_gradient.prepare(lane);
    };
    rows.stream_keys(stages, keys, warp, prepare, [&](auto shape, u32 first, auto stage) {
        using Shape = decltype(shape);
        f32 scores[M][Shape::N][4] = {};
        f32 gradients[M][Shape::N][4] = {};
        f32 corrections[M][2];
        rows.template score<Shape::IS_EDGE>(scores, first, stage.left);
        result_gradient.add_dot_products(type, gradients, stage.right, lane);
        rows.weigh(scores, corrections);
        UNROLL for (u32 i = 0; i < 2 * M; i++) {
            means[i / 2][i % 2] *= corrections[i / 2][i % 2];
        }
        for_each_result<M, Shape::N>([&](u32 m, u32 n, u32 half, u32 odd) {
            const u32 i = 2 * half + odd;
            means[m][half] = fmaf(scores[m][n][i], gradients[m][n][i], means[m][half]);
        });
    });

    RowStatistics statistics[M][2];
    UNROLL for (u32 i = 0; i < 2 * M; i++) {
        const u32 m = i / 2;
        const u32 half = i % 2;
        const Normalizer<Problem> normalize(problem, row_sum(rows.totals[m][half]));
        const f32 mean = normalize(row_sum(means[m][half]));
        statistics[m][half] = {rows.maxima[m][half], normalize(1.0f), mean};
        const u32 row = rows.first_row + fragment_row(lane, m, half);
        if (lane % 4 == 0 && row < problem.queries()) {
            *statistics_of(problem, place.group, row) = statistics[m][half];
        }
    }
    __syncthreads();

    f32 sums[M][COLUMNS][4] = {};
    rows.stream_keys(stages, keys, warp, [] {}, [&](auto shape, u32 first, auto stage) {
        using Shape = decltype(shape);
        f32 scores[M][Shape::N][4] = {};
        f32 gradients[M][Shape::N][4] = {};
        rows.template score<Shape::IS_EDGE>(scores, first, stage.left);
        result_gradient.add_dot_products(type, gradients, stage.right, lane);
        for_each_result<M, Shape::N>([&](u32 m, u32 n, u32 half, u32 odd) {
            const u32 i = 2 * half + odd;
            differentiate_softmax(problem, statistics[m][half], scores[m][n][i], gradients[m][n][i]);
        });
        add_weighted_rows(type, sums, gradients, stage.left, lane);
    });
    for_each_result<M, COLUMNS>([&](u32 m, u32 n, u32 half, u32 odd) {
        sums[m][n][2 * half + odd] *= problem.scale();
    });
    rows.write(own.left, sums);
}

template <class Problem>
DEVICE void attention_key_gradient(const Problem& problem, u32 block, u32 thread) {
    constexpr u32 M = Problem::M;
    constexpr u32 ROWS = 16 * M * Problem::WARPS;
    constexpr u32 COLUMNS = 2 * Tile<Problem::HEAD_DIM>::STEPS;
    const typename Problem::Half type;

    const u32 warp = warp_of(thread);
    const u32 lane = thread % 32;
    const BlockPlace place = place_block(block, problem.tiles(), problem.groups());
    const u32 head = place.group;
    const u32 first_key = place.tile * ROWS + 16 * M * warp;
    const Sequence<Problem> sequence(problem, 0, head);
    const u32 queries = problem.queries();
    const auto first_to_see = [&](u32 key) {
        return Problem::CAUSAL ? saturating_sub(key + queries, problem.keys()) : 0;
    };

    const auto own = Stage<Problem, ROWS>::at(dynamic_shared(), 0).from(16 * M * warp);
    u8* const stages = dynamic_shared() + Stage<Problem, ROWS>::BYTES;
    LeftOperand<Problem::HEAD_DIM, M, Problem::IS_RESIDENT> keys;
    LeftOperand<Problem::VALUE_DIM, M, Problem::IS_RESIDENT> values;
    keys.tile = own.left;
    values.tile = own.right;
    UNROLL for (u32 m = 0; m < M; m++) {
        const u32 first = first_key + 16 * m;
        const u32 count = saturating_sub(problem.keys(), first);
        sequence.copy_keys(own.from(16 * m), {0, first, count}, lane);
    }

    const auto copy = [&](u32 first, auto stage) {
        sequence.copy_queries(stage.left, first, lane);
        copy_gradient(problem, stage.right, head, first, lane);
        if (lane < 16) {
            copy_async(stage.left.spare_chunk(lane), statistics_of(problem, head, first + lane),
                       first + lane < queries);
        }
    };
    const auto prepare = [&] {
        keys.prepare(lane);
        values.prepare(lane);
    };
    f32 key_sums[M][COLUMNS][4] = {};
    f32 value_sums[M][COLUMNS][4] = {};
    const auto step = [&](auto shape, u32 first, auto stage) {
        using Shape = decltype(shape);
        f32 scores[M][Shape::N][4] = {};
        f32 gradients[M][Shape::N][4] = {};
        keys.add_dot_products(type, scores, stage.left, lane);
        values.add_dot_products(type, gradients, stage.right, lane);
        for_each_result<M, Shape::N>([&](u32 m, u32 n, u32 half, u32 odd) {
            const u32 key = first_key + fragment_row(lane, m, half);
            const u32 column = fragment_column(lane, n, odd);
            const u32 row = first + column;
            f32& score = scores[m][n][2 * half + odd];
            if constexpr (Problem::HAS_BIAS) {
                const f32 bias = sequence.template bias<true>(row, key);
                score = Scoring<Problem>{problem.scale()}.biased(score, bias);
            }
            if (Shape::IS_EDGE && (row >= queries || row < first_to_see(key))) {
                score = hidden_score();
            }
            const RowStatistics statistics = *(const RowStatistics*)stage.left.spare_chunk(column);
            differentiate_softmax(problem, statistics, score, gradients[m][n][2 * half + odd]);
        });
        add_weighted_rows(type, value_sums, scores, stage.right, lane);
        add_weighted_rows(type, key_sums, gradients, stage.left, lane);
    };
    const u32 end = first_key < problem.keys() ? queries : 0;
    stream_tiles<Problem>(stages, first_to_see(place.tile * ROWS), queries, warp, copy, prepare,
                          [&](u32 first, auto stage) {
        step_through_tile<Problem>(first, stage, first_to_see(first_key),
                                   first_to_see(first_key + 16 * M - 1), end, end, step);
    });

    for_each_result<M, COLUMNS>([&](u32 m, u32 n, u32 half, u32 odd) {
        key_sums[m][n][2 * half + odd] *= problem.scale();
    });
    UNROLL for (u32 m = 0; m < M; m++) {
        const u32 first = first_key + 16 * m;
        const u32 count = saturating_sub(problem.keys(), first);
        own.left.from(16 * m).write_rows(problem, key_sums[m], count, lane, [&](u32 row) {
            return Token{head, queries + first + row};
        });
        own.right.from(16 * m).write_rows(problem, value_sums[m], count, lane, [&](u32 row) {
            return Token{head, queries + problem.keys() + first + row};
        });
    }
}
