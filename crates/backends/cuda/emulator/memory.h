// Memory that shows up a kernel's faults.

#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// The byte that fills undefined memory. It makes a NaN in every float type, and the largest index.
constexpr int GARBAGE = 0xff;

struct Span {
    uint8_t* start = nullptr;
    size_t size = 0;

    uint8_t* end() const { return start + size; }

    bool contains(const void* address, size_t bytes) const {
        size_t offset = (uintptr_t)address - (uintptr_t)start;
        return offset <= size && bytes <= size - offset;
    }
};

// Zeroed memory between two inaccessible regions. It ends as near to the second as its alignment
// allows.
class GuardedMemory {
public:
    GuardedMemory(size_t bytes, size_t alignment);
    GuardedMemory(const GuardedMemory&) = delete;
    ~GuardedMemory();

    Span span() const { return usable; }

private:
    Span mapping;
    Span usable;
};

inline size_t round_up(size_t value, size_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

} // namespace emulator
