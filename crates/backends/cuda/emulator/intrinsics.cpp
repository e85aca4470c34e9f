// CUDA's own device functions.

#include "executor.h"
#include "floats.h"

#include "kernel.h"

using namespace emulator;

namespace {

struct ShuffleOperands {
    unsigned source;
    uint64_t given;
    uint64_t received;
};

void exchange_values(void* const (&lanes)[WARP_SIZE]) {
    for (void* lane : lanes) {
        if (auto* own = (ShuffleOperands*)lane) {
            auto* source = (ShuffleOperands*)lanes[own->source];
            own->received = source ? source->given : ~0ull;
        }
    }
}

unsigned source_lane(Shuffle kind, unsigned lane, unsigned operand, unsigned width) {
    unsigned first = lane / width * width;
    operand %= WARP_SIZE;
    switch (kind) {
    case Shuffle::Index:
        return first + operand % width;
    case Shuffle::Xor:
        return (lane ^ operand) < first + width ? lane ^ operand : lane;
    case Shuffle::Up:
        return lane >= first + operand ? lane - operand : lane;
    case Shuffle::Down:
        return lane + operand < first + width ? lane + operand : lane;
    }
    __builtin_unreachable();
}

// Replaces each lane's predicate with the bits of all.
void collect_votes(void* const (&lanes)[WARP_SIZE]) {
    unsigned ballot = 0;
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        if (lanes[lane] && *(unsigned*)lanes[lane]) {
            ballot |= 1u << lane;
        }
    }
    for (void* lane : lanes) {
        if (lane) {
            *(unsigned*)lane = ballot;
        }
    }
}

} // namespace

void emulator::shuffle(Shuffle kind, unsigned mask, void* value, unsigned bytes, unsigned operand,
                       int width) {
    if (width < 1 || width > (int)WARP_SIZE || __popc(width) != 1) {
        fault("a shuffle's width of %d is not a power of two up to 32", width);
    }
    ShuffleOperands operands = {source_lane(kind, threadIdx.x % WARP_SIZE, operand, width), 0, 0};
    std::memcpy(&operands.given, value, bytes);
    converge(mask, exchange_values, &operands);
    std::memcpy(value, &operands.received, bytes);
}

void __syncthreads() { block_barrier(false); }
int __syncthreads_or(int predicate) { return block_barrier(predicate); }

void __syncwarp(unsigned mask) {
    converge(mask, [](void* const(&)[WARP_SIZE]) {}, &mask);
}

// One host thread runs the whole launch, so it sees every write in order.
void __threadfence() {}

unsigned __ballot_sync(unsigned mask, int predicate) {
    unsigned vote = predicate;
    converge(mask, collect_votes, &vote);
    return vote;
}

int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }

float min(float a, float b) { return fminf(a, b); }
float max(float a, float b) { return fmaxf(a, b); }
float rsqrtf(float x) noexcept { return 1 / std::sqrt((double)x); }

unsigned __float_as_uint(float value) { return bit_cast<unsigned>(value); }
int __float_as_int(float value) { return bit_cast<int>(value); }
float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
float __int_as_float(int bits) { return bit_cast<float>(bits); }

unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    unsigned result = 0;
    for (int byte = 0; byte < 4; byte++) {
        unsigned source = selector >> 4 * byte & 7;
        result |= (bytes >> 8 * source & 0xff) << 8 * byte;
    }
    return result;
}

unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
int __ffs(int bits) { return __builtin_ffs(bits); }
int __popc(unsigned bits) { return __builtin_popcount(bits); }
