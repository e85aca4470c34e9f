// The memory that the card can reach.

#pragma once

#include <cstddef>

namespace emulator {

// Throws `std::runtime_error` unless the range is within one live allocation.
void check_allocated(const char* what, const void* address, size_t bytes);

// Whether `address` is in an allocation that was written past its end. The guard pages miss that
// if the size is not a multiple of the alignment.
bool is_overrun(const void* address);

// The bytes that this process has allocated on the card.
size_t allocated_bytes();

} // namespace emulator
