// What every function of the stand-in libraries does on entry and on failure.

#pragma once

#include <cstdio>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace emulator {

// Thrown to end a call with a status of its library.
struct Refusal {
    int status;
    std::string reason;
};

inline void require(bool condition, int status, const char* reason) {
    if (!condition) {
        throw Refusal{status, reason};
    }
}

// Guards the card and all objects of the libraries.
inline std::mutex card_mutex;

// Runs the body of a library's function. A status says little, so the reason for it is printed.
template <class Status, class Body> Status call(const char* function, Body body) {
    std::lock_guard lock(card_mutex);
    try {
        body();
        return Status(0);
    } catch (const Refusal& refusal) {
        fprintf(stderr, "CUDA emulator: %s: %s\n", function, refusal.reason.c_str());
        return Status(refusal.status);
    }
}

// The live objects of one kind. A handle is never reused, so one that is stale gets `STATUS`.
template <class Object, int STATUS> class Handles {
public:
    template <class Handle> static void create(Handle* handle, std::shared_ptr<Object> object) {
        // Small numbers are the default streams.
        static uintptr_t next = 0x1000;
        all()[++next] = std::move(object);
        *handle = (Handle)next;
    }

    template <class Handle> static void create(Handle* handle, Object object = {}) {
        create(handle, std::make_shared<Object>(std::move(object)));
    }

    static const std::shared_ptr<Object>& get(const void* handle) {
        auto found = all().find((uintptr_t)handle);
        require(found != all().end(), STATUS, "a handle was never created, or is destroyed");
        return found->second;
    }

    static void destroy(const void* handle) {
        get(handle);
        all().erase((uintptr_t)handle);
    }

    // Never destroyed, since other threads may call while the process exits.
    static auto& all() {
        static auto* objects = new std::map<uintptr_t, std::shared_ptr<Object>>();
        return *objects;
    }
};

} // namespace emulator
