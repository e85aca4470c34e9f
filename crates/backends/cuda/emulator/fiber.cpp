#include "fiber.h"

namespace emulator {

#ifdef __x86_64__

extern "C" void emulator_switch_stacks(void** save, void* load);

constexpr int SAVED_REGISTERS = 6;

asm(R"(
    .pushsection .text
    .globl emulator_switch_stacks
    .hidden emulator_switch_stacks
emulator_switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

void Fiber::prepare(Span stack, void (*entry)()) {
    void** top = (void**)stack.end();
    // A null return address for `entry`, which also aligns the stack as a call does.
    *--top = nullptr;
    *--top = (void*)entry;
    stack_pointer = top - SAVED_REGISTERS;
}

void Fiber::switch_to(Fiber& next) { emulator_switch_stacks(&stack_pointer, next.stack_pointer); }

#else

void Fiber::prepare(Span stack, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack.start;
    context.uc_stack.ss_size = stack.size;
    context.uc_link = nullptr;
    makecontext(&context, entry, 0);
}

void Fiber::switch_to(Fiber& next) { swapcontext(&context, &next.context); }

#endif

} // namespace emulator
