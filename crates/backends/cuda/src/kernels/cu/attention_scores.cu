// What the kernels of attention share: sequences, scores and the online softmax.
//
// GROUP query heads that have the same keys and values are taken together. The *rows* of a sequence
// are its queries in those heads: row `r` is query `r / GROUP` in head `r % GROUP` of the group.

constexpr f32 LOG2_E = 1.4426950408889634f;
constexpr f32 LOWEST_SCORE = -3.4028234e38f;
// `Attention::MASKED`.
constexpr f32 MASKED_SCORE = -1e30f;

DEVICE f32 hidden_score() { return __uint_as_float(0xff800000u); }
DEVICE u32 saturating_sub(u32 a, u32 b) { return a - min(a, b); }

// One sequence in one group of heads. Whatever the tables say, it lies within the operands.
template <class Problem> struct Sequence {
    const Problem& problem;
    u32 index;
    u32 first_head;
    u32 first_query;
    u32 queries;
    u32 first_key;
    u32 keys;

    DEVICE Sequence(const Problem& problem, u32 index, u32 group)
        : problem(problem), first_head(group * Problem::GROUP) {
        select(index);
    }

    DEVICE void select(u32 sequence) {
        index = sequence;
        first_query = problem.query_offset(index);
        const u32 end = min(problem.query_offset(index + 1), problem.queries());
        queries = saturating_sub(end, first_query);
        first_key = problem.first_key(index);
        const u32 length = problem.key_offset(index + 1) - problem.key_offset(index);
        keys = min(length, saturating_sub(problem.keys(), first_key));
    }

    DEVICE u32 rows() const { return queries * Problem::GROUP; }

    DEVICE Token token(u32 row) const {
        return {first_head + row % Problem::GROUP, first_query + row / Problem::GROUP};
    }

    // How many keys a row sees. Rows past the last see all of them.
    DEVICE u32 visible(u32 row) const {
        const u32 later_queries = saturating_sub(queries, row / Problem::GROUP + 1);
        return Problem::CAUSAL ? saturating_sub(keys, later_queries) : keys;
    }

    // Rows and keys past the last read the bias of the last.
    template <bool MAY_BE_PAST> DEVICE f32 bias(u32 row, u32 key) const {
        const Token query = token(Problem::BIAS_IS_PER_KEY ? 0 : min(row, rows() - 1));
        const u32 column = first_key + (MAY_BE_PAST ? min(key, keys - 1) : key);
        return problem.bias(query.head, query.row, column);
    }

    // A warp starts to copy 16 rows of queries.
    DEVICE void copy_queries(Tile<Problem::HEAD_DIM> tile, u32 first_row, u32 lane) const {
        tile.copy_rows(saturating_sub(rows(), first_row), lane, [&](u32 row) {
            const Token query = token(first_row + row);
            return problem.query_address(query.head, query.row, 0);
        });
    }

    // Where the 16 keys from a multiple of 16 are, since pages hold a multiple of 16.
    struct Run {
        u32 page;
        u32 slot;
        u32 count;
    };

    // `entry` is what `page_entry` gave for the key `first`.
    template <class Entry> DEVICE Run run(u32 first, Entry entry) const {
        if constexpr (Problem::IS_PAGED) {
            const u32 page = problem.entry_of(entry, problem.pages());
            return {page, first % problem.page_size(), page < problem.pages() ? keys - first : 0};
        } else {
            return {0, first_key + first, keys - first};
        }
    }

    // A warp starts to copy the keys and values of a run.
    template <class Stage> DEVICE void copy_keys(Stage stage, Run run, u32 lane) const {
        stage.left.copy_rows(run.count, lane, [&](u32 row) {
            return problem.key_address(first_head, run.page, run.slot + row, 0);
        });
        stage.right.copy_rows(run.count, lane, [&](u32 row) {
            return problem.value_address(first_head, run.page, run.slot + row, 0);
        });
    }
};

// The entry of the page table for a key. It is not checked yet, so that nothing waits for the load,
// and so that it may be loaded for a key that turns out not to exist.
template <class Problem> DEVICE auto page_entry(const Problem& problem, u32 sequence, u32 key) {
    if constexpr (Problem::IS_PAGED) {
        using Entry = decltype(problem.page_table(0, 0));
        return key < problem.keys() ? problem.page_table(sequence, key / problem.page_size())
                                    : Entry();
    } else {
        return 0;
    }
}

// The last sequence whose `start` is at most `position`.
template <class Problem, class Start>
DEVICE u32 find_sequence(const Problem& problem, u32 position, Start start) {
    u32 low = 0;
    u32 high = problem.sequences();
    while (high - low > 1) {
        const u32 middle = (low + high) / 2;
        if (start(middle) <= position) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

// The tile and the group of heads that a block takes.
struct BlockPlace {
    u32 tile;
    u32 group;
};

// Blocks go through 32 groups at a time, whose keys stay in the L2 cache, and tile by tile within
// those, so that the longest tiles of causal attention can start first.
DEVICE BlockPlace place_block(u32 block, u32 tiles, u32 groups) {
    const u32 first_group = block / (32 * tiles) * 32;
    const u32 rest = block - first_group * tiles;
    const u32 width = min(32u, groups - first_group);
    return {rest / width, first_group + rest % width};
}

// The arithmetic of the softmax. Without a bias, a score is the plain dot product and a maximum is
// in units of log 2, so that a weight takes one FMA and one exp2; the scale is positive. With a
// bias both are in natural units, since the lowest float is a usual bias and must not overflow.
template <class Problem> struct Scoring {
    f32 scale;

    DEVICE f32 biased(f32 product, f32 bias) const {
        return fmaf(Problem::MASKING && bias < MASKED_SCORE ? 0.0f : product, scale, bias);
    }

    DEVICE f32 as_maximum(f32 score) const {
        return Problem::HAS_BIAS ? score : score * (scale * LOG2_E);
    }

    // What weights are multiplied by when their maximum rises.
    DEVICE static f32 correction(f32 maximum, f32 new_maximum) {
        return fast_exp2((maximum - new_maximum) * (Problem::HAS_BIAS ? LOG2_E : 1.0f));
    }

    DEVICE f32 weight(f32 score, f32 maximum) const {
        return Problem::HAS_BIAS ? correction(score, maximum)
                                 : fast_exp2(fmaf(score, scale * LOG2_E, -maximum));
    }
};

// Divides a row's weighted sums by the sum of its weights.
template <class Problem> struct Normalizer {
    // Whether the weights are all zero, or include a NaN.
    bool is_empty;
    f32 reciprocal;
    f32 empty_result;

    DEVICE Normalizer(const Problem& problem, f32 total)
        : is_empty(!(total > 0.0f)), reciprocal(fast_reciprocal(total)) {
        const bool is_nan = Problem::EMPTY_IS_NAN && problem.keys() > 0;
        empty_result = is_nan ? __uint_as_float(0x7fc00000u) : 0.0f;
    }

    DEVICE f32 operator()(f32 sum) const { return is_empty ? empty_result : sum * reciprocal; }
};

// The shape of one step of a warp: 8 N tokens, which it may not all see if IS_EDGE.
template <u32 COLUMNS, bool EDGE> struct StepShape {
    static constexpr u32 N = COLUMNS / 8;
    static constexpr bool IS_EDGE = EDGE;
};

// Calls `step(shape, first, stage)` for a tile's tokens from `start` to `end`. Those from
// `whole_start` to `whole_end` need no mask, and go STEP at a time; the others go 16 at a time, so
// that a ragged edge or a diagonal wastes little.
template <class Problem, class Stage, class Step>
DEVICE void step_through_tile(u32 first, Stage stage, u32 start, u32 whole_start, u32 whole_end,
                              u32 end, Step step) {
    const u32 tile_end = min(first + Problem::TILE, end);
    u32 token = first + saturating_sub(start, first) / 16 * 16;
    _Pragma("unroll 1") while (token < tile_end) {
        if (token >= whole_start && token + Problem::STEP <= min(tile_end, whole_end)) {
            step(StepShape<Problem::STEP, false>(), token, stage.from(token - first));
            token += Problem::STEP;
        } else {
            step(StepShape<16, true>(), token, stage.from(token - first));
            token += 16;
        }
    }
}

// A warp's 16 M rows of queries, and the state of their online softmax.
template <class Problem, u32 M> struct QueryRows {
    const Sequence<Problem>& sequence;
    u32 first_row;
    u32 lane;
    LeftOperand<Problem::HEAD_DIM, M, Problem::IS_RESIDENT> queries;
    f32 maxima[M][2];
    // Each lane sums its own columns.
    f32 totals[M][2];

    DEVICE QueryRows(const Sequence<Problem>& sequence, u32 first_row, u32 lane,
                     Tile<Problem::HEAD_DIM> tile)
        : sequence(sequence), first_row(first_row), lane(lane) {
        queries.tile = tile;
        UNROLL for (u32 i = 0; i < 2 * M; i++) {
            maxima[i / 2][i % 2] = LOWEST_SCORE;
            totals[i / 2][i % 2] = 0.0f;
        }
    }

    DEVICE Scoring<Problem> scoring() const { return {sequence.problem.scale()}; }

    DEVICE void copy_queries() const {
        UNROLL for (u32 m = 0; m < M; m++) {
            sequence.copy_queries(queries.tile.from(16 * m), first_row + 16 * m, lane);
        }
    }

    // The block streams the first `keys` keys, and the warp steps through those that it sees.
    template <class Prepare, class Step>
    DEVICE void stream_keys(u8* stages, u32 keys, u32 warp, Prepare prepare, Step step) const {
        const u32 seen_by_all = sequence.visible(first_row);
        const u32 seen = first_row < sequence.rows() ? sequence.visible(first_row + 16 * M - 1) : 0;
        const auto copy = [&](u32 first, auto stage) {
            const auto entry = page_entry(sequence.problem, sequence.index, first);
            sequence.copy_keys(stage, sequence.run(first, entry), lane);
        };
        stream_tiles<Problem>(stages, 0, keys, warp, copy, prepare, [&](u32 first, auto stage) {
            step_through_tile<Problem>(first, stage, 0, 0, seen_by_all, seen, step);
        });
    }

    // The scores for the keys from `first`. `scores` starts as zeros.
    template <bool IS_EDGE, u32 N>
    DEVICE void score(f32 (&scores)[M][N][4], u32 first, Tile<Problem::HEAD_DIM> keys) {
        // These are loaded first, so that the product hides their latency.
        f32 key_biases[N][2];
        if constexpr (Problem::BIAS_IS_PER_KEY) {
            UNROLL for (u32 i = 0; i < 2 * N; i++) {
                const u32 key = first + fragment_column(lane, i / 2, i % 2);
                key_biases[i / 2][i % 2] = sequence.template bias<IS_EDGE>(0, key);
            }
        }
        queries.add_dot_products(typename Problem::Half(), scores, keys, lane);
        for_each_result<M, N>([&](u32 m, u32 n, u32 half, u32 odd) {
            const u32 row = first_row + fragment_row(lane, m, half);
            const u32 key = first + fragment_column(lane, n, odd);
            f32& score = scores[m][n][2 * half + odd];
            if constexpr (Problem::BIAS_IS_PER_KEY) {
                score = scoring().biased(score, key_biases[n][odd]);
            } else if constexpr (Problem::HAS_BIAS) {
                score = scoring().biased(score, sequence.template bias<IS_EDGE>(row, key));
            }
            if (IS_EDGE && key >= sequence.visible(row)) {
                score = hidden_score();
            }
        });
    }

    // Turns scores into weights. Earlier sums of weights must be multiplied by `corrections`.
    template <u32 N> DEVICE void weigh(f32 (&scores)[M][N][4], f32 (&corrections)[M][2]) {
        UNROLL for (u32 i = 0; i < 2 * M; i++) {
            const u32 m = i / 2;
            const u32 half = i % 2;
            f32 highest = fmaxf(scores[m][0][2 * half], scores[m][0][2 * half + 1]);
            UNROLL for (u32 n = 1; n < N; n++) {
                highest = fmaxf(highest, fmaxf(scores[m][n][2 * half], scores[m][n][2 * half + 1]));
            }
            const f32 maximum = fmaxf(maxima[m][half], scoring().as_maximum(row_max(highest)));
            corrections[m][half] = Scoring<Problem>::correction(maxima[m][half], maximum);
            maxima[m][half] = maximum;
            totals[m][half] *= corrections[m][half];
        }
        for_each_result<M, N>([&](u32 m, u32 n, u32 half, u32 odd) {
            f32& score = scores[m][n][2 * half + odd];
            score = scoring().weight(score, maxima[m][half]);
            totals[m][half] += score;
        });
    }

    // Adds the weighted values of a stage, whose keys start at `first`, to `sums`.
    template <class Shape, class Stage, u32 COLUMNS>
    DEVICE void attend(Shape, u32 first, Stage stage, f32 (&sums)[M][COLUMNS][4]) {
        f32 scores[M][Shape::N][4] = {};
        f32 corrections[M][2];
        score<Shape::IS_EDGE>(scores, first, stage.left);
        weigh(scores, corrections);
        for_each_result<M, COLUMNS>([&](u32 m, u32 n, u32 half, u32 odd) {
            sums[m][n][2 * half + odd] *= corrections[m][half];
        });
        add_weighted_rows(typename Problem::Half(), sums, scores, stage.right, lane);
    }

    // Writes the rows that exist, through the tile of the queries or another that only this warp
    // uses.
    template <u32 DIM, u32 COLUMNS>
    DEVICE void write(Tile<DIM> tile, const f32 (&results)[M][COLUMNS][4]) const {
        UNROLL for (u32 m = 0; m < M; m++) {
            const u32 first = first_row + 16 * m;
            tile.from(16 * m).write_rows(sequence.problem, results[m],
                                         saturating_sub(sequence.rows(), first), lane,
                                         [&](u32 row) { return sequence.token(first + row); });
        }
    }
};
