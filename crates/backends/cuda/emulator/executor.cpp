#include "executor.h"

#include "fiber.h"

#include <algorithm>
#include <csignal>
#include <cstdarg>
#include <cstring>
#include <deque>
#include <mutex>
#include <pthread.h>
#include <stdexcept>

#include "kernel.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t DYNAMIC_SHARED_ALIGNMENT = 128;
constexpr size_t MAX_SHARED_BYTES = 256 << 10;
constexpr int FAULT_SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

enum class State { New, Ready, InWarpInstruction, AtBarrier, Returned };

struct Thread {
    State state;
    Fiber fiber;
    Span stack;
    unsigned mask;
    WarpInstruction instruction;
    void* operands;
    AsyncCopies copies;
};

struct Executor {
    std::mutex mutex;
    pthread_t host_thread;
    struct sigaction host_actions[NSIG];
    Fiber scheduler;
    Thread threads[MAX_BLOCK_SIZE];
    std::deque<GuardedMemory> stacks;
    std::vector<Span> free_stacks;
    GuardedMemory shared{MAX_SHARED_BYTES, DYNAMIC_SHARED_ALIGNMENT};

    const Function* function;
    const Launch* launch;
    Span dynamic_shared;
    bool any_predicate;
    bool barrier_result;
    bool waited_for_earlier_kernels;
    char fault[512];
};

// Never destroyed, since other threads of the host may launch while the process exits.
Executor& executor = *new Executor();

Thread& running() { return executor.threads[threadIdx.x]; }

void suspend(State state) {
    running().state = state;
    running().fiber.switch_to(executor.scheduler);
}

[[noreturn]] void fail(const std::string& cause) {
    throw std::runtime_error("kernel `" + executor.function->name + "`, block " +
                             std::to_string(blockIdx.x) + ", thread " +
                             std::to_string(threadIdx.x) + ": " + cause);
}

void on_signal(int signal, siginfo_t* info, void*) {
    if (!pthread_equal(pthread_self(), executor.host_thread)) {
        // The instruction faults again, into the host's own handler.
        sigaction(signal, &executor.host_actions[signal], nullptr);
        return;
    }
    if (signal == SIGFPE) {
        fault("an integer division by zero, or one that overflows");
    }
    fault("%s at %p", strsignal(signal), info->si_addr);
}

// While it lives, a bad access ends the launch and not the process.
struct SignalHandlers {
    SignalHandlers() {
        executor.host_thread = pthread_self();
        struct sigaction action = {};
        action.sa_sigaction = on_signal;
        // The handler never returns, so nothing would unblock the signal.
        action.sa_flags = SA_SIGINFO | SA_NODEFER;
        for (int signal : FAULT_SIGNALS) {
            sigaction(signal, &action, &executor.host_actions[signal]);
        }
    }

    ~SignalHandlers() {
        for (int signal : FAULT_SIGNALS) {
            sigaction(signal, &executor.host_actions[signal], nullptr);
        }
    }
};

void thread_main() {
    executor.function->entry(executor.launch->argument);
    suspend(State::Returned);
}

void start(Thread& thread) {
    if (executor.free_stacks.empty()) {
        executor.free_stacks.push_back(executor.stacks.emplace_back(STACK_BYTES, 16).span());
    }
    thread.stack = executor.free_stacks.back();
    executor.free_stacks.pop_back();
    thread.fiber.prepare(thread.stack, thread_main);
    thread.copies.pending.clear();
    thread.copies.committed_groups = 0;
}

void resume(unsigned index) {
    Thread& thread = executor.threads[index];
    if (thread.state == State::New) {
        start(thread);
    } else if (thread.state != State::Ready) {
        return;
    }
    threadIdx.x = index;
    executor.scheduler.switch_to(thread.fiber);
    if (executor.fault[0]) {
        fail(executor.fault);
    }
    if (thread.state == State::Returned) {
        executor.free_stacks.push_back(thread.stack);
    }
}

// Runs the instruction that `leader` waits at, if its other lanes have arrived.
bool try_instruction(Thread* warp, const Thread& leader) {
    void* operands[WARP_SIZE] = {};
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        const Thread& thread = warp[lane];
        if (!(leader.mask >> lane & 1) || thread.state == State::Returned) {
            continue;
        }
        if (thread.state != State::InWarpInstruction || thread.mask != leader.mask ||
            thread.instruction != leader.instruction) {
            return false;
        }
        operands[lane] = thread.operands;
    }
    leader.instruction(operands);
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        if (operands[lane]) {
            warp[lane].state = State::Ready;
        }
    }
    return true;
}

unsigned in_block_order(unsigned position, unsigned count) {
    return blockIdx.x % 2 ? count - 1 - position : position;
}

// Runs the warp that starts at thread `first`, until each lane has returned or is at a barrier.
void run_warp(unsigned first) {
    Thread* warp = &executor.threads[first];
    for (bool progressed = true; progressed;) {
        for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
            resume(first + in_block_order(lane, WARP_SIZE));
        }
        progressed = false;
        bool stuck = false;
        for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
            if (warp[lane].state == State::InWarpInstruction) {
                threadIdx.x = first + lane;
                (try_instruction(warp, warp[lane]) ? progressed : stuck) = true;
            }
        }
        if (stuck && !progressed) {
            fail("deadlock: it waits in a warp's instruction for lanes that wait elsewhere");
        }
    }
}

// Tells whether any thread was at the barrier.
bool release_barrier() {
    executor.barrier_result = executor.any_predicate;
    executor.any_predicate = false;
    bool released = false;
    for (unsigned index = 0; index < blockDim.x; index++) {
        if (executor.threads[index].state == State::AtBarrier) {
            executor.threads[index].state = State::Ready;
            released = true;
        }
    }
    return released;
}

void run_block() {
    for (Span shared : {executor.function->static_shared, executor.dynamic_shared}) {
        std::fill(shared.start, shared.end(), GARBAGE);
    }
    unsigned warps = (blockDim.x + WARP_SIZE - 1) / WARP_SIZE;
    for (unsigned index = 0; index < warps * WARP_SIZE; index++) {
        executor.threads[index].state = index < blockDim.x ? State::New : State::Returned;
    }
    do {
        for (unsigned warp = 0; warp < warps; warp++) {
            run_warp(in_block_order(warp, warps) * WARP_SIZE);
        }
    } while (release_barrier());
}

} // namespace

void execute(const Function& function, const Launch& launch) {
    std::lock_guard lock(executor.mutex);
    SignalHandlers handlers;
    executor.function = &function;
    executor.launch = &launch;
    size_t reserved = round_up(launch.dynamic_shared_bytes, DYNAMIC_SHARED_ALIGNMENT);
    executor.dynamic_shared = {executor.shared.span().end() - reserved,
                               launch.dynamic_shared_bytes};
    executor.any_predicate = false;
    executor.waited_for_earlier_kernels = false;
    executor.fault[0] = 0;
    // A launch that faulted has not given its stacks back.
    executor.free_stacks.clear();
    for (const GuardedMemory& stack : executor.stacks) {
        executor.free_stacks.push_back(stack.span());
    }

    gridDim = {launch.blocks, 1, 1};
    blockDim = {launch.threads, 1, 1};
    for (blockIdx.x = 0; blockIdx.x < launch.blocks; blockIdx.x++) {
        run_block();
    }
    if (launch.programmatic && !executor.waited_for_earlier_kernels) {
        throw std::runtime_error("kernel `" + function.name +
                                 "` may start early, but never waits for earlier kernels");
    }
}

void fault(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(executor.fault, sizeof executor.fault, format, arguments);
    va_end(arguments);
    suspend(State::Returned);
    __builtin_unreachable();
}

bool block_barrier(bool predicate) {
    executor.any_predicate |= predicate;
    suspend(State::AtBarrier);
    return executor.barrier_result;
}

void converge(unsigned mask, WarpInstruction instruction, void* operands) {
    if (!(mask >> threadIdx.x % WARP_SIZE & 1)) {
        fault("its lane is not in the mask %#x that it gives", mask);
    }
    Thread& thread = running();
    thread.mask = mask;
    thread.instruction = instruction;
    thread.operands = operands;
    suspend(State::InWarpInstruction);
}

AsyncCopies& async_copies() { return running().copies; }

Span dynamic_shared_memory() { return executor.dynamic_shared; }

bool is_shared(const void* address, size_t bytes) {
    return executor.dynamic_shared.contains(address, bytes) ||
           executor.function->static_shared.contains(address, bytes);
}

void note_wait_for_earlier_kernels() { executor.waited_for_earlier_kernels = true; }

} // namespace emulator
