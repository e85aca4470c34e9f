// The operation graphs that are emulated: a forward convolution in two dimensions, then a chain of
// additions and ReLUs.

#pragma once

#include "cudnn_descriptor.h"
#include "elements.h"

#include <array>
#include <optional>

namespace emulator {

// An image, a channel, a row and a column.
using Position = std::array<int64_t, 4>;

// The address of each tensor, by its id.
using Addresses = std::map<int64_t, void*>;

struct Tensor {
    explicit Tensor(const Descriptor& descriptor);

    // An axis of size 1 is broadcast.
    int64_t index(Position position) const;
    size_t bytes() const;

    int64_t id;
    Element element;
    Position sizes;
    Position strides;
    int64_t alignment;
    bool is_virtual;
};

struct Convolution {
    explicit Convolution(const Descriptor& operation);

    float sum(const void* input, const void* filters, Position position, bool tf32) const;

    Tensor x, w, y;
    std::vector<int64_t> padding, strides, dilations;
};

// An addition if it has an addend, and otherwise a ReLU.
struct Pointwise {
    explicit Pointwise(const Descriptor& operation);

    Tensor x, y;
    std::optional<Tensor> addend;
};

struct OperationGraph {
    explicit OperationGraph(const Descriptor& graph);

    const Tensor& output() const;
    // The tensors that are not virtual.
    std::vector<Tensor> operands() const;
    void run(const Addresses& addresses, bool tf32) const;

    Convolution convolution;
    std::vector<Pointwise> epilogue;
};

} // namespace emulator
