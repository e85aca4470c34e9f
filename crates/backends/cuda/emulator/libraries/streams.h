// Streams. Work runs as late as CUDA allows, when something waits for it, so that a missing wait
// gives a wrong answer.

#pragma once

#include <cuda.h>
#include <functional>

namespace emulator {

// It throws `std::runtime_error` for a fault. The next wait for its stream then fails. On a real
// card the whole context would be lost, but here other tests go on.
using Work = std::function<void()>;

// Adds `work` to the stream, or to the graph that is being captured from it.
void enqueue(CUstream stream, Work work);

bool is_capturing(CUstream stream);
void synchronize(CUstream stream);
void run_all_streams();

} // namespace emulator
