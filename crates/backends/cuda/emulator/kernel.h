// Comes before a kernel's text, and makes it compile for the host: CUDA's keywords and intrinsics,
// and the functions that `primitives.cu` writes in PTX.
//
// Tests compile thousands of kernels, so this includes no header and defines only templates. The
// rest is in `intrinsics.cpp` and `primitives.cpp`.

#define EMULATED

#define DEVICE inline
#define __global__ __attribute__((visibility("default")))
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// Blocks run one after another, so they can all use one copy. `Module` finds it as the `.bss`.
#define __shared__ static

#pragma GCC visibility push(default)

struct uint3 {
    unsigned x, y, z;
};

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
int __syncthreads_or(int predicate);
void __syncwarp(unsigned mask = ~0u);
void __threadfence();

unsigned __ballot_sync(unsigned mask, int predicate);
int __any_sync(unsigned mask, int predicate);
int __all_sync(unsigned mask, int predicate);

namespace emulator {

enum class Shuffle { Index, Xor, Up, Down };

// Replaces the bytes at `value` with those of another lane.
void shuffle(Shuffle kind, unsigned mask, void* value, unsigned bytes, unsigned operand, int width);

template <class T> T shuffled(Shuffle kind, unsigned mask, T value, unsigned operand, int width) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a shuffle moves 32 or 64 bits");
    shuffle(kind, mask, &value, sizeof(T), operand, width);
    return value;
}

// Fibers switch only at barriers and warp instructions, so every update is atomic.
template <class T> T exchange(T* address, T value) {
    T old = *address;
    *address = value;
    return old;
}

} // namespace emulator

template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
    return emulator::shuffled(emulator::Shuffle::Index, mask, value, lane, width);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
    return emulator::shuffled(emulator::Shuffle::Xor, mask, value, bits, width);
}

template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    return emulator::shuffled(emulator::Shuffle::Up, mask, value, delta, width);
}

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    return emulator::shuffled(emulator::Shuffle::Down, mask, value, delta, width);
}

float min(float a, float b);
float max(float a, float b);

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }

template <class T, class V> T atomicExch(T* address, V value) {
    return emulator::exchange<T>(address, value);
}

template <class T, class V> T atomicAdd(T* address, V value) {
    return emulator::exchange<T>(address, *address + (T)value);
}

template <class T, class V> T atomicMin(T* address, V value) {
    return emulator::exchange<T>(address, min(*address, (T)value));
}

template <class T, class V> T atomicMax(T* address, V value) {
    return emulator::exchange<T>(address, max(*address, (T)value));
}

template <class T, class V> T atomicAnd(T* address, V value) {
    return emulator::exchange<T>(address, *address & (T)value);
}

template <class T, class V> T atomicOr(T* address, V value) {
    return emulator::exchange<T>(address, *address | (T)value);
}

unsigned __float_as_uint(float value);
int __float_as_int(float value);
float __uint_as_float(unsigned bits);
float __int_as_float(int bits);
unsigned __byte_perm(unsigned low, unsigned high, unsigned selector);
unsigned __umulhi(unsigned a, unsigned b);
int __clz(int bits);
int __ffs(int bits);
int __popc(unsigned bits);

extern "C" {
int abs(int) noexcept;
float acosf(float) noexcept;
float asinf(float) noexcept;
float atan2f(float, float) noexcept;
float atanf(float) noexcept;
float ceilf(float) noexcept;
float copysignf(float, float) noexcept;
float cosf(float) noexcept;
float erff(float) noexcept;
float exp2f(float) noexcept;
float expf(float) noexcept;
float expm1f(float) noexcept;
float fabsf(float) noexcept;
float floorf(float) noexcept;
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float fmodf(float, float) noexcept;
float log1pf(float) noexcept;
float log2f(float) noexcept;
float logf(float) noexcept;
float powf(float, float) noexcept;
float rintf(float) noexcept;
float rsqrtf(float) noexcept;
float sinf(float) noexcept;
float sqrtf(float) noexcept;
float tanf(float) noexcept;
float tanhf(float) noexcept;
float truncf(float) noexcept;
}

// What follows is documented in `primitives.cu`, which also defines these three types.
struct Bf16;
struct Fp16;
struct Chunk;

unsigned char* dynamic_shared();

unsigned pack(Bf16, float low, float high);
unsigned pack(Fp16, float low, float high);
float unpack(Bf16, unsigned bits);
float unpack(Fp16, unsigned bits);
unsigned fma_pairs(Bf16, unsigned a, unsigned b, unsigned c);
unsigned fma_pairs(Fp16, unsigned a, unsigned b, unsigned c);
float fast_exp2(float x);
float fast_reciprocal(float x);

void mma(Bf16, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void mma(Fp16, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void load_matrices(unsigned (&matrices)[4], const void* row);
void load_matrices_transposed(unsigned (&matrices)[4], const void* row);

void copy_async(void* to, const void* from, bool exists);
void commit_copies();
void land_copies(int pending_groups);
template <int PENDING> void wait_for_copies() { land_copies(PENDING); }

Chunk load_streaming(const void* from);
void wait_for_earlier_kernels();
void let_next_kernel_start();

#pragma GCC visibility pop
