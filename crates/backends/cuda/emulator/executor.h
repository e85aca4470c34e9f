// Runs a kernel: one launch at a time, its blocks one after another, each thread as a fiber.
//
// A warp runs as far as it can before the next one starts, and odd blocks take their warps and
// lanes in reverse, so that a missing barrier gives a wrong answer.

#pragma once

#include "memory.h"

#include <string>
#include <vector>

namespace emulator {

constexpr unsigned WARP_SIZE = 32;
constexpr unsigned MAX_BLOCK_SIZE = 1024;

struct Function {
    std::string name;
    // Calls the kernel with a copy of the bytes at `argument`.
    void (*entry)(const void* argument);
    size_t argument_bytes;
    Span static_shared;
};

struct Launch {
    unsigned blocks;
    unsigned threads;
    size_t dynamic_shared_bytes;
    const void* argument;
    // Whether the kernel may start before the one ahead of it has ended.
    bool programmatic = false;
};

// Throws `std::runtime_error` with the kernel, the block, the thread and what it did wrong.
void execute(const Function& function, const Launch& launch);

// The rest is for the running thread of a kernel.

// Ends the launch with an error.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);

// Waits for all threads that have not returned, and tells whether any gave `true`.
bool block_barrier(bool predicate);

// Does a warp's instruction. It gets the operands of each lane, and null for a lane that takes no
// part.
using WarpInstruction = void (*)(void* const (&operands)[WARP_SIZE]);

// Waits until the lanes of `mask` that have not returned are at `instruction`, and runs it once.
void converge(unsigned mask, WarpInstruction instruction, void* operands);

struct PendingCopy {
    void* to;
    uint8_t bytes[16];
    unsigned group;
};

struct AsyncCopies {
    std::vector<PendingCopy> pending;
    unsigned committed_groups;
};

AsyncCopies& async_copies();
Span dynamic_shared_memory();
bool is_shared(const void* address, size_t bytes);
void note_wait_for_earlier_kernels();

} // namespace emulator
