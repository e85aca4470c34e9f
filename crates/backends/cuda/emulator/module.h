// Compiles a kernel's text to a shared object for the host, and loads it.

#pragma once

#include "executor.h"

#include <string>
#include <vector>

namespace emulator {

// The kernels that `text` defines.
std::vector<std::string> entry_names(const std::string& text);

// Returns the bytes of the shared object, which is cached beside this library. Throws
// `std::runtime_error` with the compiler's messages.
std::string compile(const std::string& text, const std::vector<std::string>& options = {});

class Module {
public:
    // Takes what `compile` returned. Throws `std::runtime_error` if `image` is something else.
    explicit Module(const void* image);
    Module(const Module&) = delete;
    ~Module();

    // Throws `std::runtime_error` if the module has no such kernel.
    Function function(const std::string& name) const;

private:
    void* handle;
};

} // namespace emulator
