// A warp's part of decode attention in float32, for one query in GROUP heads. It reads single
// elements, and so takes operands of any type and layout. A lane has every 32nd column.

// Sums each of 2 HALF values over the warp. Afterwards `values[0]` is the sum for `lane / 2`, if
// there were 16. Each exchange halves the values that a lane holds.
template <u32 HALF> DEVICE void sum_across_lanes(f32 (&values)[16], u32 lane) {
    if constexpr (HALF == 0) {
        values[0] += __shfl_xor_sync(0xffffffffu, values[0], 1);
    } else {
        const bool is_upper = lane & 2 * HALF;
        UNROLL for (u32 i = 0; i < HALF; i++) {
            const f32 kept = is_upper ? values[HALF + i] : values[i];
            const f32 given = is_upper ? values[i] : values[HALF + i];
            values[i] = kept + __shfl_xor_sync(0xffffffffu, given, 2 * HALF);
        }
        sum_across_lanes<HALF / 2>(values, lane);
    }
}

template <class Problem> struct DecodeWarp {
    static constexpr u32 ROWS = Problem::GROUP;
    static constexpr u32 HEAD_COLUMNS = (Problem::HEAD_DIM + 31) / 32;
    static constexpr u32 VALUE_COLUMNS = (Problem::VALUE_DIM + 31) / 32;

    const Sequence<Problem>& sequence;
    u32 first_row;
    u32 row_count;
    u32 warp;
    u32 lane;

    // This lane's columns of a row of DIM elements, or zeros.
    template <u32 DIM, u32 COLUMNS, class Read>
    DEVICE void load_row(f32 (&row)[COLUMNS], bool exists, Read read) const {
        UNROLL for (u32 i = 0; i < COLUMNS; i++) {
            const u32 column = 32 * i + lane;
            row[i] = exists && (DIM % 32 == 0 || column < DIM) ? read(column) : 0.0f;
        }
    }

    // The score of a row for the key `first + lane / 2`.
    DEVICE f32 score(u32 row, const f32 (&query)[HEAD_COLUMNS], u32 first,
                     const f32 (&keys)[16][HEAD_COLUMNS], u32 end) const {
        f32 products[16] = {};
        UNROLL for (u32 j = 0; j < 16; j++) {
            UNROLL for (u32 i = 0; i < HEAD_COLUMNS; i++) {
                products[j] = fmaf(query[i], keys[j][i], products[j]);
            }
        }
        sum_across_lanes<8>(products, lane);
        const u32 key = first + lane / 2;
        if constexpr (Problem::HAS_BIAS) {
            const f32 bias = sequence.template bias<true>(first_row + row, key);
            products[0] = Scoring<Problem>{sequence.problem.scale()}.biased(products[0], bias);
        }
        return key < end ? products[0] : hidden_score();
    }

    // Takes the runs from the key `start` to `end`, which `next_run` locates in order.
    template <class NextRun>
    DEVICE void attend(u32 start, u32 stride, u32 end, NextRun next_run) const {
        const Problem& problem = sequence.problem;
        const Scoring<Problem> scoring = {problem.scale()};
        f32 queries[ROWS][HEAD_COLUMNS];
        f32 maxima[ROWS];
        f32 totals[ROWS] = {};
        f32 sums[ROWS][VALUE_COLUMNS] = {};
        UNROLL for (u32 row = 0; row < ROWS; row++) {
            const Token query = sequence.token(first_row + row);
            load_row<Problem::HEAD_DIM>(queries[row], true, [&](u32 column) {
                return problem.query(query.head, query.row, column);
            });
            maxima[row] = LOWEST_SCORE;
        }

        for (u32 first = start; first < end; first += stride) {
            const auto run = next_run(first);
            f32 keys[16][HEAD_COLUMNS];
            f32 values[16][VALUE_COLUMNS];
            UNROLL for (u32 j = 0; j < 16; j++) {
                load_row<Problem::HEAD_DIM>(keys[j], j < run.count, [&](u32 column) {
                    return problem.key(sequence.first_head, run.page, run.slot + j, column);
                });
                load_row<Problem::VALUE_DIM>(values[j], j < run.count, [&](u32 column) {
                    return problem.value(sequence.first_head, run.page, run.slot + j, column);
                });
            }
            UNROLL for (u32 row = 0; row < ROWS; row++) {
                const f32 own_score = score(row, queries[row], first, keys, end);
                f32 highest = own_score;
                UNROLL for (u32 distance = 2; distance < 32; distance *= 2) {
                    highest = fmaxf(highest, __shfl_xor_sync(0xffffffffu, highest, distance));
                }
                const f32 maximum = fmaxf(maxima[row], scoring.as_maximum(highest));
                const f32 correction = scoring.correction(maxima[row], maximum);
                const f32 own_weight = scoring.weight(own_score, maximum);
                maxima[row] = maximum;
                totals[row] *= correction;
                UNROLL for (u32 i = 0; i < VALUE_COLUMNS; i++) {
                    sums[row][i] *= correction;
                }
                UNROLL for (u32 j = 0; j < 16; j++) {
                    const f32 weight = __shfl_sync(0xffffffffu, own_weight, 2 * j);
                    totals[row] += weight;
                    UNROLL for (u32 i = 0; i < VALUE_COLUMNS; i++) {
                        sums[row][i] = fmaf(weight, values[j][i], sums[row][i]);
                    }
                }
            }
        }

        Partial* const partials = (Partial*)(dynamic_shared() + warp * Problem::WARP_BYTES);
        UNROLL for (u32 row = 0; row < ROWS; row++) {
            UNROLL for (u32 i = 0; i < VALUE_COLUMNS; i++) {
                const u32 column = 32 * i + lane;
                const f32 next = __shfl_xor_sync(0xffffffffu, sums[row][i], 1);
                if (lane % 2 == 0 && column < Problem::VALUE_DIM) {
                    const Partial partial = {maxima[row], totals[row], {sums[row][i], next}};
                    partials[row * PARTIAL_PITCH<Problem> + column / 2] = partial;
                }
            }
        }
    }
};
