#include "memory.h"

#include <new>
#include <sys/mman.h>
#include <unistd.h>

namespace emulator {

// More than a page, since an access that is one row too far can be many pages too far.
constexpr size_t GUARD_BYTES = 1 << 20;

GuardedMemory::GuardedMemory(size_t bytes, size_t alignment) {
    size_t accessible = round_up(bytes, sysconf(_SC_PAGESIZE));
    mapping.size = accessible + 2 * GUARD_BYTES;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    mapping.start = (uint8_t*)mmap(nullptr, mapping.size, PROT_NONE, flags, -1, 0);
    if (mapping.start == MAP_FAILED) {
        throw std::bad_alloc();
    }
    if (mprotect(mapping.start + GUARD_BYTES, accessible, PROT_READ | PROT_WRITE) != 0) {
        munmap(mapping.start, mapping.size);
        throw std::bad_alloc();
    }
    usable = {mapping.end() - GUARD_BYTES - round_up(bytes, alignment), bytes};
}

GuardedMemory::~GuardedMemory() { munmap(mapping.start, mapping.size); }

} // namespace emulator
