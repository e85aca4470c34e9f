// The driver's functions that allocate, copy and fill memory.

#include "allocations.h"

#include "../memory.h"
#include "card.h"
#include "streams.h"

#include <algorithm>
#include <cstring>
#include <vector>

using namespace emulator;

namespace {

constexpr size_t ALIGNMENT = 256;

enum class Place { Device, PinnedHost };

struct Allocation {
    std::unique_ptr<GuardedMemory> memory;
    Place place;
};

// By their first address. Never destroyed, since other threads may call while the process exits.
auto& allocations = *new std::map<const void*, Allocation>();
size_t used_device_bytes;

const Allocation* find(const void* address, size_t bytes) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) {
        return nullptr;
    }
    const Allocation& allocation = std::prev(after)->second;
    return allocation.memory->span().contains(address, bytes) ? &allocation : nullptr;
}

void* allocate(size_t bytes, Place place) {
    require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
    size_t available = card().memory_bytes - (place == Place::Device ? used_device_bytes : 0);
    require(bytes <= available, CUDA_ERROR_OUT_OF_MEMORY, "there is not enough memory");
    std::unique_ptr<GuardedMemory> memory;
    try {
        memory = std::make_unique<GuardedMemory>(bytes, ALIGNMENT);
    } catch (const std::bad_alloc&) {
        throw Refusal{CUDA_ERROR_OUT_OF_MEMORY, "the host has not enough memory"};
    }
    void* start = memory->span().start;
    std::memset(start, GARBAGE, round_up(bytes, ALIGNMENT));
    allocations[start] = {std::move(memory), place};
    if (place == Place::Device) {
        used_device_bytes += bytes;
    }
    return start;
}

void release(const void* start, Place place) {
    auto found = allocations.find(start);
    require(found != allocations.end() && found->second.place == place, CUDA_ERROR_INVALID_VALUE,
            "no such allocation starts there");
    // The driver waits for the whole card.
    run_all_streams();
    if (place == Place::Device) {
        used_device_bytes -= found->second.memory->span().size;
    }
    allocations.erase(found);
}

void* device_range(CUdeviceptr address, size_t bytes) {
    require(find((void*)address, bytes), CUDA_ERROR_INVALID_VALUE,
            "the range is not within one allocation");
    return (void*)address;
}

bool is_pinned(const void* address, size_t bytes) {
    const Allocation* allocation = find(address, 1);
    require(!allocation || (allocation->place == Place::PinnedHost && find(address, bytes)),
            CUDA_ERROR_INVALID_VALUE, "the host's range is on the card, or leaves its allocation");
    return allocation;
}

// A graph can outlive the memory that it copies, so that is checked again each time.
void enqueue_copy(CUstream stream, void* to, const void* from, size_t bytes) {
    enqueue(stream, [=, checks_to = !!find(to, bytes), checks_from = !!find(from, bytes)] {
        if (checks_to) {
            check_allocated("the destination of a copy", to, bytes);
        }
        if (checks_from) {
            check_allocated("the source of a copy", from, bytes);
        }
        std::memcpy(to, from, bytes);
    });
}

} // namespace

size_t emulator::allocated_bytes() {
    return used_device_bytes;
}

void emulator::check_allocated(const char* what, const void* address, size_t bytes) {
    if (!find(address, bytes)) {
        throw std::runtime_error(std::string(what) + " is not within one allocation");
    }
}

bool emulator::is_overrun(const void* address) {
    const Allocation* allocation = find(address, 1);
    if (!allocation) {
        return false;
    }
    Span span = allocation->memory->span();
    uint8_t* guard = span.start + round_up(span.size, ALIGNMENT);
    return std::any_of(span.end(), guard, [](uint8_t byte) { return byte != GARBAGE; });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    return call_in_context(__func__, [&] {
        *total = card().memory_bytes;
        *free = *total - used_device_bytes;
    });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    return call_in_context(__func__,
                           [&] { *address = (CUdeviceptr)allocate(bytes, Place::Device); });
}

CUresult cuMemFree(CUdeviceptr address) {
    return call_in_context(__func__, [&] { release((void*)address, Place::Device); });
}

// Under unified addressing all pinned memory is portable and mapped, whatever the flags.
CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
    return call_in_context(__func__, [&] { *pointer = allocate(bytes, Place::PinnedHost); });
}

CUresult cuMemFreeHost(void* pointer) {
    return call_in_context(__func__, [&] { release(pointer, Place::PinnedHost); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned flags) {
    return call_in_context(__func__, [&] {
        require(flags == 0 && is_pinned(pointer, 1), CUDA_ERROR_INVALID_VALUE,
                "the memory is not pinned, or the flags are not 0");
        *address = (CUdeviceptr)pointer;
    });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr address, const void* from, size_t bytes, CUstream stream) {
    return call_in_context(__func__, [&] {
        void* to = device_range(address, bytes);
        if (is_pinned(from, bytes) || is_capturing(stream)) {
            enqueue_copy(stream, to, from, bytes);
            return;
        }
        enqueue(stream, [to, staged = std::string((const char*)from, bytes)] {
            std::memcpy(to, staged.data(), staged.size());
        });
    });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return call_in_context(__func__, [&] {
        bool waits = !is_pinned(to, bytes) && !is_capturing(stream);
        enqueue_copy(stream, to, device_range(from, bytes), bytes);
        if (waits) {
            synchronize(stream);
        }
    });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return call_in_context(__func__, [&] {
        require(to + bytes <= from || from + bytes <= to, CUDA_ERROR_INVALID_VALUE,
                "the ranges overlap");
        enqueue_copy(stream, device_range(to, bytes), device_range(from, bytes), bytes);
    });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
    return call_in_context(__func__, [&] {
        enqueue(stream, [=, to = device_range(address, bytes)] {
            check_allocated("the destination of a fill", to, bytes);
            std::memset(to, value, bytes);
        });
    });
}
