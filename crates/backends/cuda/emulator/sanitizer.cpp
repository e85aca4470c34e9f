// Turns what GCC's `-fsanitize=alignment,bounds` finds in a kernel into faults of the launch.

#include "executor.h"

// Both handlers' descriptions of the check begin with this.
struct SourceLocation {
    const char* file;
    unsigned line;
    unsigned column;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(const SourceLocation* at, void* address) {
    emulator::fault("line %u accesses the misaligned address %p", at->line, address);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(const SourceLocation* at, uintptr_t index) {
    emulator::fault("line %u has the index %d, which is outside its array", at->line, (int)index);
}
