// The one emulated card, and its primary context.

#pragma once

#include "call.h"

#include <cuda.h>

namespace emulator {

struct Card {
    int major;
    int minor;
    size_t memory_bytes;
    int driver_version;
    unsigned busy_percent;

    // The most shared memory that a block can opt in to.
    size_t shared_bytes() const;
};

const Card& card();

inline constexpr char BUS_ID[] = "0000:3B:00.0";

// Refuses with `status` unless the context is current on this thread.
void require_context(int status);

// Runs the body of a function of the driver that needs the context.
template <class Body> CUresult call_in_context(const char* function, Body body) {
    return call<CUresult>(function, [&] {
        require_context(CUDA_ERROR_INVALID_CONTEXT);
        body();
    });
}

} // namespace emulator
