// cuDNN's descriptors. One refers to another by its handle, and so must not outlive it.

#pragma once

#include "call.h"

#include <cstring>
#include <cudnn.h>
#include <vector>

namespace emulator {

struct Descriptor;
using Descriptors = Handles<Descriptor, CUDNN_STATUS_BAD_PARAM>;

struct Descriptor {
    using Name = cudnnBackendAttributeName_t;

    cudnnBackendDescriptorType_t kind;
    bool finalized = false;
    std::map<Name, std::string> attributes = {};

    static const Descriptor& finished(const void* handle, cudnnBackendDescriptorType_t kind) {
        const Descriptor& descriptor = *Descriptors::get(handle);
        require(descriptor.kind == kind && descriptor.finalized, CUDNN_STATUS_BAD_PARAM,
                "a descriptor is of the wrong kind, or is not finalized");
        return descriptor;
    }

    template <class T> void set(Name name, const std::vector<T>& values) {
        attributes[name].assign((const char*)values.data(), values.size() * sizeof(T));
    }

    template <class T> std::vector<T> all(Name name) const {
        auto found = attributes.find(name);
        if (found == attributes.end()) {
            throw Refusal{CUDNN_STATUS_BAD_PARAM,
                          "the attribute " + std::to_string(name) + " is not set"};
        }
        const T* values = (const T*)found->second.data();
        return {values, values + found->second.size() / sizeof(T)};
    }

    template <class T> T one(Name name) const {
        std::vector<T> values = all<T>(name);
        require(values.size() == 1, CUDNN_STATUS_BAD_PARAM, "an attribute needs exactly one value");
        return values[0];
    }

    template <class T> T one_or(Name name, T otherwise) const {
        return attributes.count(name) ? one<T>(name) : otherwise;
    }

    const Descriptor& linked(Name name, cudnnBackendDescriptorType_t linked_kind) const {
        return finished(one<void*>(name), linked_kind);
    }
};

} // namespace emulator
