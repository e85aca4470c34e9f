// A matmul with few rows, as in decode, where reading the weights takes all the time.
//
// The weights go from global memory straight into the left fragments of `mma`, and the rows are the
// right ones. A sum does not depend on the order of its terms, so each thread takes whole chunks of
// K, wherever the fragment's layout would have them. The warps of a block share its columns, and
// divide K.

// One chunk of a column's weights, with the scale and the zero point of its block.
struct Weights {
    Chunk chunk;
    f32 scale;
    f32 zero;
};

// The levels of the lowest four codes of 4 bits, as bytes. A permutation selects among eight bytes,
// so the top bit of each code chooses between the results of two.
template <class Problem> DEVICE u32 look_up_levels(u32 codes) {
    const u32 lower = __byte_perm(Problem::TABLE_0, Problem::TABLE_1, codes & 0x7777u);
    const u32 upper = __byte_perm(Problem::TABLE_2, Problem::TABLE_3, codes & 0x7777u);
    return __byte_perm(lower, upper, 0x3210u | (codes >> 1 & 0x4444u));
}

// Eight weights from `part` on, as four pairs of 16-bit floats.
template <class Problem> DEVICE Chunk dequantized_pairs(const Weights& weights, u32 part) {
    typedef typename Problem::Half Half;
    constexpr u32 BITS = Problem::WEIGHT_BITS;
    Chunk pairs = weights.chunk;
    u32 levels[2] = {};
    if constexpr (Problem::HAS_LEVELS) {
        levels[0] = look_up_levels<Problem>(weights.chunk.words[part]);
        levels[1] = look_up_levels<Problem>(weights.chunk.words[part] >> 16);
    }
    if constexpr (Problem::HAS_EXACT_CODES) {
        // A level in the mantissa of 128 makes 128 + level. Without a table, pair `i` has the codes
        // `i` and `i + 4`.
        const u32 one = pack(Half(), 1.0f, 1.0f);
        const u32 offset = (0xc300u | Problem::ZERO_POINT) * 0x10001u;
        const u32 scale = __byte_perm(__float_as_uint(weights.scale), 0, 0x3232);
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            const u32 biased = Problem::HAS_LEVELS
                ? __byte_perm(levels[i / 2], 0x43u, 0x4140 + i % 2 * 0x0202)
                : (weights.chunk.words[part] >> 4 * i & 0x000f000fu) | 0x43004300u;
            const u32 codes = fma_pairs(Half(), biased, one, offset);
            pairs.words[i] = fma_pairs(Half(), codes, scale, 0x80008000u);
        }
    } else if constexpr (BITS < 16) {
        // Likewise in the mantissa of 2^23, since converting an integer is slow.
        const f32 offset = -weights.zero * weights.scale;
        f32 values[8];
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            const u32 bit = (8 * part + i) * BITS;
            const u32 word = weights.chunk.words[bit / 32];
            const u32 biased = BITS == 8 || Problem::HAS_LEVELS
                ? __byte_perm(BITS == 8 ? word : levels[i / 4], 0x4b000000u, 0x7650 + i % 4)
                : (word >> bit % 32 & ((1u << BITS) - 1)) | 0x4b000000u;
            values[i] = fmaf(__uint_as_float(biased) - 8388608.0f, weights.scale, offset);
        }
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            pairs.words[i] = pack(Half(), values[2 * i], values[2 * i + 1]);
        }
    }
    return pairs;
}

// Eight elements of a row, in the order that `dequantized_pairs` gives its weights.
template <class Problem> DEVICE Chunk paired_like_weights(const Chunk& x) {
    if constexpr (Problem::HAS_EXACT_CODES && !Problem::HAS_LEVELS) {
        return {{__byte_perm(x.words[0], x.words[2], 0x5410),
                 __byte_perm(x.words[0], x.words[2], 0x7632),
                 __byte_perm(x.words[1], x.words[3], 0x5410),
                 __byte_perm(x.words[1], x.words[3], 0x7632)}};
    } else {
        return x;
    }
}

template <class Problem> DEVICE void matvec(const Problem& problem, u32 block, u32 thread) {
    typedef typename Problem::Half Half;
    constexpr u32 WARPS = Problem::WARPS;
    constexpr u32 UNROLL = Problem::UNROLL;
    constexpr u32 CHUNKS = Problem::CHUNKS;
    constexpr u32 ROW_TILES = Problem::ROW_TILES;
    constexpr u32 COLUMN_TILES = Problem::COLUMN_TILES;
    constexpr u32 ROWS = 8 * ROW_TILES;
    constexpr u32 COLUMNS = 16 * COLUMN_TILES;
    // The chunks of a row that go with one chunk of weights.
    constexpr u32 PARTS = 16 / Problem::WEIGHT_BITS;
    constexpr u32 ROUND_CHUNKS = 4 * UNROLL * WARPS;
    constexpr bool HAS_WHOLE_ROUNDS = CHUNKS % ROUND_CHUNKS == 0;

    // Blocks with the same columns are neighbours, so that all but one find them in the cache.
    const u32 row_blocks = (problem.rows() + ROWS - 1) / ROWS;
    const u32 first_row = block % row_blocks * ROWS;
    const u32 first_column = block / row_blocks * COLUMNS;
    const u32 warp = thread / 32;
    const u32 line = thread % 32 / 4;
    const u32 own_chunk = 4 * UNROLL * warp + thread % 4;

    Weights weights[UNROLL][2 * COLUMN_TILES];
    const auto load_weights = [&](u32 first_chunk) {
#pragma unroll
        for (u32 c = 0; c < 2 * COLUMN_TILES; c++) {
            const u32 column = min(first_column + 8 * c + line, problem.columns() - 1);
#pragma unroll
            for (u32 u = 0; u < UNROLL; u++) {
                const u32 chunk = first_chunk + 4 * u;
                Weights& own = weights[u][c];
                own = {};
                if (HAS_WHOLE_ROUNDS || chunk < CHUNKS) {
                    own.chunk = load_streaming((const Chunk*)problem.column_address(column) + chunk);
                    if constexpr (Problem::WEIGHT_BITS < 16) {
                        own.scale = problem.scales(column, chunk * 8 * PARTS / Problem::BLOCK);
                        own.zero = problem.zeros(column, chunk * 8 * PARTS / Problem::BLOCK);
                    }
                }
            }
        }
    };

    load_weights(own_chunk);
    wait_for_earlier_kernels();

    f32 sums[COLUMN_TILES][ROW_TILES][4] = {};
#pragma unroll 1
    for (u32 round = 0; round < CHUNKS; round += ROUND_CHUNKS) {
#pragma unroll
        for (u32 u = 0; u < UNROLL; u++) {
            const u32 chunk = round + own_chunk + 4 * u;
#pragma unroll
            for (u32 part = 0; part < PARTS; part++) {
                Chunk pairs[2 * COLUMN_TILES];
#pragma unroll
                for (u32 c = 0; c < 2 * COLUMN_TILES; c++) {
                    pairs[c] = dequantized_pairs<Problem>(weights[u][c], part);
                }
#pragma unroll
                for (u32 r = 0; r < ROW_TILES; r++) {
                    const u32 row = first_row + 8 * r + line;
                    Chunk x = {};
                    if (row < problem.rows() && (HAS_WHOLE_ROUNDS || chunk < CHUNKS)) {
                        x = ((const Chunk*)problem.row_address(row))[chunk * PARTS + part];
                    }
                    x = paired_like_weights<Problem>(x);
#pragma unroll
                    for (u32 c = 0; c < COLUMN_TILES; c++) {
                        const u32* upper = pairs[2 * c].words;
                        const u32* lower = pairs[2 * c + 1].words;
#pragma unroll
                        for (u32 i = 0; i < 4; i += 2) {
                            const u32 a[4] = {upper[i], lower[i], upper[i + 1], lower[i + 1]};
                            mma(Half(), sums[c][r], a, x.words[i], x.words[i + 1]);
                        }
                    }
                }
            }
        }
        if (round + ROUND_CHUNKS < CHUNKS) {
            load_weights(round + ROUND_CHUNKS + own_chunk);
        }
    }

    // The padding spreads a fragment over the banks.
    __shared__ f32 partial_sums[WARPS][ROWS][COLUMNS + 4];
#pragma unroll
    for (u32 c = 0; c < COLUMN_TILES; c++) {
#pragma unroll
        for (u32 r = 0; r < ROW_TILES; r++) {
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                const u32 row = 8 * r + thread % 4 * 2 + i % 2;
                partial_sums[warp][row][16 * c + i / 2 * 8 + line] = sums[c][r][i];
            }
        }
    }
    __syncthreads();
    for (u32 i = thread; i < ROWS * COLUMNS; i += 32 * WARPS) {
        const u32 row = first_row + i / COLUMNS;
        const u32 column = first_column + i % COLUMNS;
        if (row < problem.rows() && column < problem.columns()) {
            f32 total = 0.0f;
#pragma unroll
            for (u32 other = 0; other < WARPS; other++) {
                total += partial_sums[other][i / COLUMNS][i % COLUMNS];
            }
            problem.put(0, row, column, problem.finish(0, row, column, total));
        }
    }
}
