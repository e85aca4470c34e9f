// The host's version of the PTX in `primitives.cu`, after the PTX ISA.

#include "executor.h"
#include "floats.h"

#include "kernel.h"

#include "../src/kernels/cu/primitives.cu"

using namespace emulator;

namespace {

template <class Format> u32 pack_pair(double low, double high) {
    return Format::round(low) | (u32)Format::round(high) << 16;
}

template <class Format> u32 fma_pair(u32 a, u32 b, u32 c) {
    auto half = [&](int shift) {
        double product = (double)Format::widen(a >> shift) * Format::widen(b >> shift);
        return product + Format::widen(c >> shift);
    };
    return pack_pair<Format>(half(0), half(16));
}

f32 flush_subnormal(f32 x) { return std::fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

void check_alignment(const char* what, const void* address) {
    if ((uintptr_t)address % sizeof(Chunk) != 0) {
        fault("%s, %p, is not aligned to 16 bytes", what, address);
    }
}

void check_shared_chunk(const char* what, const void* address) {
    check_alignment(what, address);
    if (!is_shared(address, sizeof(Chunk))) {
        fault("%s, %p, is outside the block's shared memory", what, address);
    }
}

void check_global_chunk(const char* what, const void* address) {
    check_alignment(what, address);
    if (is_shared(address, sizeof(Chunk))) {
        fault("%s, %p, is in shared memory", what, address);
    }
}

// The operands of an instruction that is undefined unless all 32 lanes execute it.
struct WholeWarp {
    bool executed = false;
};

template <class Operands, void INSTRUCTION(Operands* const (&)[WARP_SIZE])>
void on_whole_warp(const char* name, Operands operands) {
    auto instruction = [](void* const(&lanes)[WARP_SIZE]) {
        Operands* typed[WARP_SIZE];
        for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
            if (!lanes[lane]) {
                return;
            }
            typed[lane] = (Operands*)lanes[lane];
        }
        INSTRUCTION(typed);
        for (Operands* lane : typed) {
            lane->executed = true;
        }
    };
    converge(~0u, instruction, &operands);
    if (!operands.executed) {
        fault("`%s` needs all 32 lanes, but some have returned", name);
    }
}

struct MmaOperands : WholeWarp {
    f32* sums;
    const u32* a;
    u32 b[2];
};

// Lane `4 g + t` holds, of `a`, columns `2 t` and `2 t + 1` of row `g`, then the same 8 rows down,
// 8 columns right, and both. Of `b` it holds rows `2 t` and `2 t + 1` of column `g`, then the same
// 8 rows down. Of the sums it holds columns `2 t` and `2 t + 1` of row `g`, then of row `g + 8`.
template <class Format> void multiply(MmaOperands* const (&lanes)[WARP_SIZE]) {
    f32 a[16][16];
    f32 b[16][8];
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        for (unsigned half = 0; half < 2; half++) {
            unsigned group = lane / 4;
            unsigned term = lane % 4 * 2 + half;
            for (unsigned word = 0; word < 4; word++) {
                a[group + word % 2 * 8][term + word / 2 * 8] =
                    Format::widen(lanes[lane]->a[word] >> 16 * half);
            }
            for (unsigned word = 0; word < 2; word++) {
                b[term + word * 8][group] = Format::widen(lanes[lane]->b[word] >> 16 * half);
            }
        }
    }
    for (unsigned row = 0; row < 16; row++) {
        f32 sums[8] = {};
        for (unsigned term = 0; term < 16; term++) {
            for (unsigned column = 0; column < 8; column++) {
                sums[column] += a[row][term] * b[term][column];
            }
        }
        for (unsigned column = 0; column < 8; column++) {
            lanes[row % 8 * 4 + column / 2]->sums[row / 8 * 2 + column % 2] += sums[column];
        }
    }
}

struct LoadOperands : WholeWarp {
    u32* matrices;
    const u16* row;
};

// Lane `4 g + t` gets columns `2 t` and `2 t + 1` of row `g` of each matrix, or of its transpose.
template <bool TRANSPOSED> void distribute(LoadOperands* const (&lanes)[WARP_SIZE]) {
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        for (unsigned matrix = 0; matrix < 4; matrix++) {
            LoadOperands* const* rows = &lanes[8 * matrix];
            auto element = [&](unsigned column) -> u32 {
                return TRANSPOSED ? rows[column]->row[lane / 4] : rows[lane / 4]->row[column];
            };
            lanes[lane]->matrices[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
        }
    }
}

template <bool TRANSPOSED> void ldmatrix(u32* matrices, const void* row) {
    check_shared_chunk("the row of `ldmatrix`", row);
    LoadOperands operands = {{}, matrices, (const u16*)row};
    on_whole_warp<LoadOperands, distribute<TRANSPOSED>>("ldmatrix", operands);
}

} // namespace

u8* dynamic_shared() { return dynamic_shared_memory().start; }

u32 pack(Bf16, f32 low, f32 high) { return pack_pair<BFloat>(low, high); }
u32 pack(Fp16, f32 low, f32 high) { return pack_pair<Half>(low, high); }
f32 unpack(Bf16, u32 bits) { return __uint_as_float(bits << 16); }
f32 unpack(Fp16, u32 bits) { return Half::widen(bits); }
u32 fma_pairs(Bf16, u32 a, u32 b, u32 c) { return fma_pair<BFloat>(a, b, c); }
u32 fma_pairs(Fp16, u32 a, u32 b, u32 c) { return fma_pair<Half>(a, b, c); }

f32 fast_exp2(f32 x) { return flush_subnormal(exp2f(x)); }
f32 fast_reciprocal(f32 x) { return flush_subnormal(1 / flush_subnormal(x)); }

void mma(Bf16, f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    on_whole_warp<MmaOperands, multiply<BFloat>>("mma", {{}, sums, a, {b0, b1}});
}

void mma(Fp16, f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    on_whole_warp<MmaOperands, multiply<Half>>("mma", {{}, sums, a, {b0, b1}});
}

void load_matrices(u32 (&matrices)[4], const void* row) { ldmatrix<false>(matrices, row); }

void load_matrices_transposed(u32 (&matrices)[4], const void* row) {
    ldmatrix<true>(matrices, row);
}

void copy_async(void* to, const void* from, bool exists) {
    check_shared_chunk("the destination of `copy_async`", to);
    // The alignment is required even where nothing is read.
    check_global_chunk("the source of `copy_async`", from);
    AsyncCopies& copies = async_copies();
    PendingCopy copy = {to, {}, copies.committed_groups};
    if (exists) {
        std::memcpy(copy.bytes, from, sizeof copy.bytes);
    }
    copies.pending.push_back(copy);
    // The copy may land at any time, so until the wait neither the old bytes nor the new are there.
    std::memset(to, GARBAGE, sizeof copy.bytes);
}

void commit_copies() { async_copies().committed_groups++; }

void land_copies(int pending_groups) {
    AsyncCopies& copies = async_copies();
    auto copy = copies.pending.begin();
    while (copy != copies.pending.end() && copy->group + pending_groups < copies.committed_groups) {
        std::memcpy(copy->to, copy->bytes, sizeof copy->bytes);
        ++copy;
    }
    copies.pending.erase(copies.pending.begin(), copy);
}

Chunk load_streaming(const void* from) {
    check_global_chunk("the source of `load_streaming`", from);
    return *(const Chunk*)from;
}

void wait_for_earlier_kernels() { note_wait_for_earlier_kernels(); }

// These two only change when things happen.
void let_next_kernel_start() {}
