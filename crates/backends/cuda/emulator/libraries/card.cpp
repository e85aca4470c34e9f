// The driver's functions for devices, contexts and errors.

#include "card.h"

#include <cmath>
#include <unistd.h>

using namespace emulator;

namespace {

constexpr int MULTIPROCESSORS = 4;

const CUcontext PRIMARY_CONTEXT = (CUcontext)0x100;

pid_t initializing_process;
thread_local CUcontext current_context;

double setting(const char* variable, double otherwise) {
    const char* value = getenv(variable);
    return value ? atof(value) : otherwise;
}

void require_initialized() {
    require(initializing_process == getpid(), CUDA_ERROR_NOT_INITIALIZED,
            "the driver was not initialized in this process");
}

void require_device(CUdevice device) {
    require_initialized();
    require(device == 0, CUDA_ERROR_INVALID_DEVICE, "there is only device 0");
}

int attribute_value(CUdevice_attribute attribute) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return MULTIPROCESSORS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return card().major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return card().minor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        return card().shared_bytes();
    default:
        throw Refusal{CUDA_ERROR_NOT_SUPPORTED, "the attribute is not emulated"};
    }
}

} // namespace

size_t Card::shared_bytes() const {
    if (major == 9 || major == 10) {
        return 227 << 10;
    }
    return (major == 8 && minor == 0 ? 163 : 99) << 10;
}

const Card& emulator::card() {
    static const int capability = std::lround(10 * setting("CUDA_EMULATOR_CAPABILITY", 9.0));
    static const Card card = {capability / 10, capability % 10,
                              (size_t)setting("CUDA_EMULATOR_MEMORY", 4ull << 30),
                              (int)setting("CUDA_EMULATOR_DRIVER", 13000),
                              (unsigned)setting("CUDA_EMULATOR_BUSY", 0)};
    return card;
}

void emulator::require_context(int status) {
    require(initializing_process == getpid() && current_context, status, "no context is current");
}

CUresult cuDriverGetVersion(int* version) {
    *version = card().driver_version;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && visible[0] != '0') {
        return CUDA_ERROR_NO_DEVICE;
    }
    return call<CUresult>(__func__, [&] {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
        if (!initializing_process) {
            initializing_process = getpid();
        }
        require_initialized();
    });
}

CUresult cuDeviceGetCount(int* count) {
    return call<CUresult>(__func__, [&] {
        require_initialized();
        *count = 1;
    });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return call<CUresult>(__func__, [&] {
        require_device(ordinal);
        *device = ordinal;
    });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
    return call<CUresult>(__func__, [&] {
        require_device(device);
        snprintf(name, length, "Emulated GPU");
    });
}

CUresult cuDeviceGetPCIBusId(char* id, int length, CUdevice device) {
    return call<CUresult>(__func__, [&] {
        require_device(device);
        snprintf(id, length, "%s", BUS_ID);
    });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return call<CUresult>(__func__, [&] {
        require_device(device);
        *value = attribute_value(attribute);
    });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
    return call<CUresult>(__func__, [&] {
        require_device(device);
        *bytes = card().memory_bytes;
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return call<CUresult>(__func__, [&] {
        require_device(device);
        *context = PRIMARY_CONTEXT;
    });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    return call<CUresult>(__func__, [&] {
        require_initialized();
        *context = current_context;
    });
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return call<CUresult>(__func__, [&] {
        require_initialized();
        require(!context || context == PRIMARY_CONTEXT, CUDA_ERROR_INVALID_CONTEXT,
                "there is no such context");
        current_context = context;
    });
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAMED(status) {status, #status}
    static const std::pair<CUresult, const char*> NAMES[] = {
        NAMED(CUDA_ERROR_CAPTURED_EVENT),
        NAMED(CUDA_ERROR_ILLEGAL_STATE),
        NAMED(CUDA_ERROR_INVALID_CONTEXT),
        NAMED(CUDA_ERROR_INVALID_DEVICE),
        NAMED(CUDA_ERROR_INVALID_HANDLE),
        NAMED(CUDA_ERROR_INVALID_IMAGE),
        NAMED(CUDA_ERROR_INVALID_VALUE),
        NAMED(CUDA_ERROR_LAUNCH_FAILED),
        NAMED(CUDA_ERROR_NOT_FOUND),
        NAMED(CUDA_ERROR_NOT_INITIALIZED),
        NAMED(CUDA_ERROR_NOT_READY),
        NAMED(CUDA_ERROR_NOT_SUPPORTED),
        NAMED(CUDA_ERROR_NO_DEVICE),
        NAMED(CUDA_ERROR_OUT_OF_MEMORY),
        NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
        NAMED(CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
        NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
    };
    *name = nullptr;
    for (auto [status, text] : NAMES) {
        if (status == error) {
            *name = text;
        }
    }
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
