// Switching between stacks.

#pragma once

#include "memory.h"

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

class Fiber {
public:
    // Makes the next switch to this fiber call `entry`, which must not return.
    void prepare(Span stack, void (*entry)());

    // Saves the running code as this fiber, and continues `next`.
    void switch_to(Fiber& next);

private:
#ifdef __x86_64__
    // `swapcontext` makes a system call for the signal mask, which costs more than most threads.
    void* stack_pointer;
#else
    ucontext_t context;
#endif
};

} // namespace emulator
