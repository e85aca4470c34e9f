// NVML's functions for the use of the card. PyTorch's wheels lack its header.

#include "allocations.h"
#include "card.h"

#include <cstring>

using namespace emulator;

namespace {

enum Status { UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_FOUND = 6 };

struct Memory {
    unsigned long long total;
    unsigned long long free;
    unsigned long long used;
};

struct Utilization {
    unsigned gpu;
    unsigned memory;
};

void* const DEVICE = (void*)0x200;

bool is_initialized;

void require_device(void* device) {
    require(device == DEVICE, INVALID_ARGUMENT, "there is no such device");
}

} // namespace

extern "C" int nvmlInit_v2() {
    return call<int>(__func__, [] { is_initialized = true; });
}

extern "C" int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** device) {
    return call<int>(__func__, [&] {
        require(is_initialized, UNINITIALIZED, "NVML was not initialized");
        require(std::strcmp(id, BUS_ID) == 0, NOT_FOUND, "no card has that address");
        *device = DEVICE;
    });
}

extern "C" int nvmlDeviceGetMemoryInfo(void* device, void* answer) {
    return call<int>(__func__, [&] {
        require_device(device);
        size_t used = allocated_bytes();
        *(Memory*)answer = {card().memory_bytes, card().memory_bytes - used, used};
    });
}

extern "C" int nvmlDeviceGetUtilizationRates(void* device, void* answer) {
    return call<int>(__func__, [&] {
        require_device(device);
        *(Utilization*)answer = {card().busy_percent, 0};
    });
}
