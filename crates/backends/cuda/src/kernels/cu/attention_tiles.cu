// Tiles of 16-bit rows in shared memory, and a warp's products of them on tensor cores.
//
// A product's results are in the layout of `mma`: `[M][N][4]` holds 16 M rows and 8 N columns, and
// a lane's `[m][n][i]` is at `fragment_row(lane, m, i / 2)` and `fragment_column(lane, n, i % 2)`.

#define UNROLL _Pragma("unroll")

// The shuffle tells the compiler that the lanes agree, so that branches on it cannot diverge.
DEVICE u32 warp_of(u32 thread) { return __shfl_sync(0xffffffffu, thread / 32, 0); }

DEVICE u32 fragment_row(u32 lane, u32 m, u32 half) { return 16 * m + 8 * half + lane / 4; }
DEVICE u32 fragment_column(u32 lane, u32 n, u32 odd) { return 8 * n + 2 * (lane % 4) + odd; }

// A row of an operand that is `[heads, tokens, DIM]`.
struct Token {
    u32 head;
    u32 row;
};

// Rows of DIM elements, which zeros fill up to a multiple of 16.
template <u32 DIM> struct Tile {
    static constexpr u32 STEPS = (DIM + 15) / 16;
    // A spare chunk after each row puts any eight rows in different banks.
    static constexpr u32 PITCH = 32 * STEPS + 16;
    // The lanes that move one row together.
    static constexpr u32 LANES = STEPS % 4 == 0 ? 8 : STEPS % 2 == 0 ? 4 : 2;

    u8* bytes;

    DEVICE Tile from(u32 row) const { return {bytes + row * PITCH}; }
    DEVICE u8* at(u32 row, u32 column) const { return bytes + row * PITCH + 2 * column; }
    DEVICE u8* spare_chunk(u32 row) const { return at(row, 16 * STEPS); }

    // A warp starts to copy 16 rows from `address(row)`. Those from `count` on become zeros.
    template <class Address> DEVICE void copy_rows(u32 count, u32 lane, Address address) const {
        UNROLL for (u32 first_row = 0; first_row < 16; first_row += 32 / LANES) {
            const u32 row = first_row + lane / LANES;
            const u8* source = (const u8*)address(row);
            UNROLL for (u32 first = 0; first < 16 * STEPS; first += 8 * LANES) {
                const u32 column = first + 8 * (lane % LANES);
                const bool exists = row < count && (DIM % 16 == 0 || column < DIM);
                copy_async(at(row, column), source + 2 * column, exists);
            }
        }
    }

    // A warp writes the first `count` of 16 rows of results to the output's `token(row)`. A 16-bit
    // output passes through this tile, so that it is stored in whole chunks.
    template <class Problem, class Locate>
    DEVICE void write_rows(const Problem& problem, const f32 (&results)[2 * STEPS][4], u32 count,
                           u32 lane, Locate token) const {
        if constexpr (Problem::OUTPUT_IS_HALF) {
            __syncwarp();
            UNROLL for (u32 n = 0; n < DIM / 8; n++) {
                UNROLL for (u32 half = 0; half < 2; half++) {
                    const f32* pair = &results[n][2 * half];
                    *(u32*)at(fragment_row(lane, 0, half), fragment_column(lane, n, 0)) =
                        pack(typename Problem::Half(), pair[0], pair[1]);
                }
            }
            __syncwarp();
            UNROLL for (u32 first_row = 0; first_row < 16; first_row += 32 / LANES) {
                const u32 row = first_row + lane / LANES;
                const Token to = token(row);
                u8* target = (u8*)problem.output_address(to.head, to.row, 0);
                UNROLL for (u32 first = 0; first < DIM; first += 8 * LANES) {
                    const u32 column = first + 8 * (lane % LANES);
                    if (row < count && (DIM % 16 == 0 || column < DIM)) {
                        *(Chunk*)(target + 2 * column) = *(const Chunk*)at(row, column);
                    }
                }
            }
        } else {
            UNROLL for (u32 half = 0; half < 2; half++) {
                const u32 row = fragment_row(lane, 0, half);
                if (row < count) {
                    const Token to = token(row);
                    UNROLL for (u32 n = 0; n < DIM / 8; n++) {
                        const f32* pair = &results[n][2 * half];
                        const u32 column = fragment_column(lane, n, 0);
                        problem.put(to.head, to.row, column / 2, {{pair[0], pair[1]}});
                    }
                }
            }
        }
    }
};

// The 16 M rows that a warp multiplies by one tile after another. They are kept in registers if
// IS_RESIDENT, and otherwise read from their tile each time.
template <u32 DIM, u32 M, bool IS_RESIDENT> struct LeftOperand {
    static constexpr u32 STEPS = Tile<DIM>::STEPS;

    Tile<DIM> tile;
    u32 fragments[M][STEPS][4];

    DEVICE void load_step(u32 step, u32 lane) {
        UNROLL for (u32 m = 0; m < M; m++) {
            load_matrices(fragments[m][step], tile.at(16 * m + lane % 16, 16 * step + lane / 16 * 8));
        }
    }

    // To be called once the tile has arrived.
    DEVICE void prepare(u32 lane) {
        if constexpr (IS_RESIDENT) {
            UNROLL for (u32 step = 0; step < STEPS; step++) {
                load_step(step, lane);
            }
        }
    }

    // Adds the dot products of these rows with the first 8 N rows of `right`.
    template <class Half, u32 N>
    DEVICE void add_dot_products(Half half, f32 (&sums)[M][N][4], Tile<DIM> right, u32 lane) {
        UNROLL for (u32 step = 0; step < STEPS; step++) {
            if constexpr (!IS_RESIDENT) {
                load_step(step, lane);
            }
            UNROLL for (u32 n = 0; n < N; n += 2) {
                u32 b[4];
                load_matrices(b, right.at(8 * n + lane % 8 + lane / 16 * 8, 16 * step + (lane & 8)));
                UNROLL for (u32 m = 0; m < M; m++) {
                    mma(half, sums[m][n], fragments[m][step], b[0], b[1]);
                    mma(half, sums[m][n + 1], fragments[m][step], b[2], b[3]);
                }
            }
        }
    }
};

// `sums += weights right`, with the weights rounded to 16 bits.
template <class Half, u32 M, u32 N, u32 COLUMNS, u32 DIM>
DEVICE void add_weighted_rows(Half half, f32 (&sums)[M][COLUMNS][4], const f32 (&weights)[M][N][4],
                              Tile<DIM> right, u32 lane) {
    UNROLL for (u32 n = 0; n < N; n += 2) {
        u32 a[M][4];
        UNROLL for (u32 m = 0; m < M; m++) {
            UNROLL for (u32 i = 0; i < 4; i++) {
                const f32* pair = &weights[m][n + i / 2][i % 2 * 2];
                a[m][i] = pack(half, pair[0], pair[1]);
            }
        }
        UNROLL for (u32 column = 0; column < COLUMNS; column += 2) {
            u32 b[4];
            load_matrices_transposed(b, right.at(8 * n + lane % 16, 8 * column + lane / 16 * 8));
            UNROLL for (u32 m = 0; m < M; m++) {
                mma(half, sums[m][column], a[m], b[0], b[1]);
                mma(half, sums[m][column + 1], a[m], b[2], b[3]);
            }
        }
    }
}

// Calls `visit(m, n, half, odd)` for each of a lane's results in `[M][N][4]`.
template <u32 M, u32 N, class Visit> DEVICE void for_each_result(Visit visit) {
    UNROLL for (u32 m = 0; m < M; m++) {
        UNROLL for (u32 n = 0; n < N; n++) {
            UNROLL for (u32 i = 0; i < 4; i++) {
                visit(m, n, i / 2, i % 2);
            }
        }
    }
}

// The sum over the four lanes that share a row of results.
DEVICE f32 row_sum(f32 x) {
    x += __shfl_xor_sync(0xffffffffu, x, 1);
    return x + __shfl_xor_sync(0xffffffffu, x, 2);
}

DEVICE f32 row_max(f32 x) {
    x = fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 1));
    return fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 2));
}

// The tiles of ROWS tokens that are copied together: keys and values, or queries and the gradient
// of their results.
template <class Problem, u32 ROWS> struct Stage {
    static constexpr u32 LEFT_BYTES = ROWS * Tile<Problem::HEAD_DIM>::PITCH;
    static constexpr u32 BYTES = LEFT_BYTES + ROWS * Tile<Problem::VALUE_DIM>::PITCH;

    Tile<Problem::HEAD_DIM> left;
    Tile<Problem::VALUE_DIM> right;

    // The stage with this index, among those that start at `bytes`.
    DEVICE static Stage at(u8* bytes, u32 index) {
        return {{bytes + index * BYTES}, {bytes + index * BYTES + LEFT_BYTES}};
    }

    DEVICE Stage from(u32 row) const { return {left.from(row), right.from(row)}; }
};

// A block streams the tokens from `start` to `end` through STAGES stages of TILE tokens.
// `copy(first, stage)` has a warp start to copy 16 tokens, and `use(first, stage)` gets each stage
// when it has arrived. `prepare()` runs before the first `use`, when earlier copies have arrived.
template <class Problem, class Copy, class Prepare, class Use>
DEVICE void stream_tiles(u8* stages, u32 start, u32 end, u32 warp, Copy copy, Prepare prepare,
                         Use use) {
    constexpr u32 TILE = Problem::TILE;
    constexpr u32 STAGES = Problem::STAGES;
    const auto fill = [&](u32 first, u32 index) {
        UNROLL for (u32 first_row = 0; first_row < TILE; first_row += 16 * Problem::WARPS) {
            const u32 row = first_row + 16 * warp;
            if (row < TILE && first + row < end) {
                copy(first + row, Stage<Problem, TILE>::at(stages, index).from(row));
            }
        }
        commit_copies();
    };
    // All stages are filled at once, so that a short sequence waits for memory only once.
    UNROLL for (u32 index = 0; index < STAGES; index++) {
        fill(start + index * TILE, index);
    }
    wait_for_copies<STAGES - 1>();
    __syncthreads();
    prepare();
    u32 index = 0;
    for (u32 first = start; first < end; first += TILE) {
        use(first, Stage<Problem, TILE>::at(stages, index));
        if (first + TILE < end) {
            // One barrier says both that this stage is free and that the next has arrived.
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            fill(first + STAGES * TILE, index);
            index = index + 1 == STAGES ? 0 : index + 1;
        }
    }
}
