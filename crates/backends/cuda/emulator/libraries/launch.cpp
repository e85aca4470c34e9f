// The driver's functions that load and launch kernels.

#include "../module.h"
#include "allocations.h"
#include "card.h"
#include "streams.h"

#include <climits>
#include <cstring>

using namespace emulator;

namespace {

// What a block gets without opting in to more, and the most that it can declare statically.
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;
constexpr size_t MAX_ARGUMENT_BYTES = 32764;

struct LoadedFunction {
    Function function;
    size_t max_dynamic_shared_bytes;
};

using Modules = Handles<Module, CUDA_ERROR_INVALID_HANDLE>;
using Functions = Handles<LoadedFunction, CUDA_ERROR_INVALID_HANDLE>;

bool is_programmatic(const CUlaunchConfig& config) {
    bool programmatic = false;
    for (unsigned index = 0; index < config.numAttrs; index++) {
        const CUlaunchAttribute& attribute = config.attrs[index];
        require(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                CUDA_ERROR_NOT_SUPPORTED, "the attribute is not emulated");
        programmatic = attribute.value.programmaticStreamSerializationAllowed;
    }
    require(!programmatic || card().major >= 9, CUDA_ERROR_NOT_SUPPORTED,
            "programmatic dependent launch needs compute capability 9.0");
    return programmatic;
}

void check_shape(const CUlaunchConfig& config, const LoadedFunction& loaded) {
    require(config.gridDimY == 1 && config.gridDimZ == 1 && config.blockDimY == 1 &&
                config.blockDimZ == 1,
            CUDA_ERROR_NOT_SUPPORTED, "only one dimension is emulated");
    require(config.gridDimX >= 1 && config.gridDimX <= INT_MAX, CUDA_ERROR_INVALID_VALUE,
            "the grid is empty or too large");
    require(config.blockDimX >= 1 && config.blockDimX <= MAX_BLOCK_SIZE, CUDA_ERROR_INVALID_VALUE,
            "the block is empty or too large");
    require(config.sharedMemBytes <= loaded.max_dynamic_shared_bytes, CUDA_ERROR_INVALID_VALUE,
            "the function has not opted in to that much shared memory");
}

// Any word of the argument may be an address.
void check_overruns(const Function& function, const std::vector<const void*>& argument) {
    for (const void* word : argument) {
        if (is_overrun(word)) {
            throw std::runtime_error("kernel `" + function.name +
                                     "` wrote past the end of an allocation");
        }
    }
}

} // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return call_in_context(__func__, [&] {
        try {
            Modules::create(module, std::make_shared<Module>(image));
        } catch (const std::runtime_error& error) {
            throw Refusal{CUDA_ERROR_INVALID_IMAGE, error.what()};
        }
    });
}

CUresult cuModuleGetFunction(CUfunction* handle, CUmodule module, const char* name) {
    return call_in_context(__func__, [&] {
        Function function;
        try {
            function = Modules::get(module)->function(name);
        } catch (const std::runtime_error& error) {
            throw Refusal{CUDA_ERROR_NOT_FOUND, error.what()};
        }
        // NVRTC refuses these two.
        require(function.static_shared.size <= DEFAULT_SHARED_BYTES, CUDA_ERROR_INVALID_IMAGE,
                "the kernel declares more than 48 KiB of shared memory");
        require(function.argument_bytes <= MAX_ARGUMENT_BYTES, CUDA_ERROR_INVALID_IMAGE,
                "the kernel's parameter is too large");
        size_t dynamic_bytes = DEFAULT_SHARED_BYTES - function.static_shared.size;
        Functions::create(handle, LoadedFunction{function, dynamic_bytes});
    });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    return call_in_context(__func__, [&] {
        require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                CUDA_ERROR_NOT_SUPPORTED, "the attribute is not emulated");
        LoadedFunction& loaded = *Functions::get(handle);
        require(value >= 0 && value + loaded.function.static_shared.size <= card().shared_bytes(),
                CUDA_ERROR_INVALID_VALUE, "the card has not that much shared memory");
        loaded.max_dynamic_shared_bytes = value;
    });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** parameters,
                          void** extra) {
    return call_in_context(__func__, [&] {
        require(parameters && !extra, CUDA_ERROR_NOT_SUPPORTED, "`extra` is not emulated");
        std::shared_ptr<LoadedFunction> loaded = Functions::get(handle);
        check_shape(*config, *loaded);
        size_t bytes = loaded->function.argument_bytes;
        std::vector<const void*> argument(round_up(bytes, sizeof(void*)) / sizeof(void*));
        std::memcpy(argument.data(), parameters[0], bytes);
        Launch launch = {config->gridDimX, config->blockDimX, config->sharedMemBytes, nullptr,
                         is_programmatic(*config)};
        enqueue(config->hStream, [loaded, launch, argument]() mutable {
            launch.argument = argument.data();
            execute(loaded->function, launch);
            check_overruns(loaded->function, argument);
        });
    });
}
