#include "cudnn_convolution.h"

#include "allocations.h"

namespace emulator {
namespace {

constexpr int BAD = CUDNN_STATUS_BAD_PARAM;
constexpr int UNSUPPORTED = CUDNN_STATUS_NOT_SUPPORTED;

Element element_of(cudnnDataType_t type) {
    switch (type) {
    case CUDNN_DATA_FLOAT:
        return Element::F32;
    case CUDNN_DATA_BFLOAT16:
        return Element::Bf16;
    case CUDNN_DATA_HALF:
        return Element::Fp16;
    default:
        throw Refusal{UNSUPPORTED, "the type is not emulated"};
    }
}

Position four_axes(const std::vector<int64_t>& values) {
    require(values.size() == 4, UNSUPPORTED, "only tensors of four axes are emulated");
    for (int64_t value : values) {
        require(value > 0, BAD, "a size or a stride is not positive");
    }
    return {values[0], values[1], values[2], values[3]};
}

Tensor linked_tensor(const Descriptor& operation, Descriptor::Name name) {
    return Tensor(operation.linked(name, CUDNN_BACKEND_TENSOR_DESCRIPTOR));
}

const Descriptor& first_operation(const Descriptor& graph) {
    return Descriptor::finished(graph.all<void*>(CUDNN_ATTR_OPERATIONGRAPH_OPS).at(0),
                                CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
}

Position position_at(int64_t count, Position sizes) {
    Position position;
    for (int axis = 3; axis >= 0; axis--) {
        position[axis] = count % sizes[axis];
        count /= sizes[axis];
    }
    return position;
}

} // namespace

Tensor::Tensor(const Descriptor& descriptor)
    : id(descriptor.one<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
      element(element_of(descriptor.one<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE))),
      sizes(four_axes(descriptor.all<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS))),
      strides(four_axes(descriptor.all<int64_t>(CUDNN_ATTR_TENSOR_STRIDES))),
      alignment(descriptor.one<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)),
      is_virtual(descriptor.one_or<char>(CUDNN_ATTR_TENSOR_IS_VIRTUAL, false)) {
    require(alignment > 0 && alignment % size_of(element) == 0, BAD,
            "the alignment is not a multiple of the element's size");
}

int64_t Tensor::index(Position position) const {
    int64_t index = 0;
    for (int axis = 0; axis < 4; axis++) {
        index += sizes[axis] == 1 ? 0 : position[axis] * strides[axis];
    }
    return index;
}

size_t Tensor::bytes() const {
    int64_t last = index({sizes[0] - 1, sizes[1] - 1, sizes[2] - 1, sizes[3] - 1});
    return (last + 1) * size_of(element);
}

Convolution::Convolution(const Descriptor& operation)
    : x(linked_tensor(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X)),
      w(linked_tensor(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W)),
      y(linked_tensor(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y)) {
    const Descriptor& window = operation.linked(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                                                CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    require(operation.one<float>(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA) == 1 &&
                operation.one<float>(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA) == 0,
            UNSUPPORTED, "only an alpha of 1 and a beta of 0 are emulated");
    require(window.one<int>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) == CUDNN_DATA_FLOAT &&
                window.one<int>(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CROSS_CORRELATION,
            UNSUPPORTED, "only a cross-correlation with sums in f32 is emulated");
    padding = window.all<int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
    strides = window.all<int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
    dilations = window.all<int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS);
    auto padding_after = window.all<int64_t>(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS);
    require(window.one<int64_t>(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS) == 2 && padding.size() == 2 &&
                padding_after.size() == 2 && strides.size() == 2 && dilations.size() == 2,
            BAD, "the window has not two dimensions");

    require(x.sizes[1] % w.sizes[1] == 0 && w.sizes[0] % (x.sizes[1] / w.sizes[1]) == 0, BAD,
            "the channels do not divide into groups");
    Position expected = {x.sizes[0], w.sizes[0]};
    for (int axis = 0; axis < 2; axis++) {
        require(padding[axis] >= 0 && padding_after[axis] >= 0 && strides[axis] > 0 &&
                    dilations[axis] > 0,
                BAD, "a padding, a stride or a dilation is out of range");
        int64_t padded = padding[axis] + x.sizes[2 + axis] + padding_after[axis];
        int64_t extent = (w.sizes[2 + axis] - 1) * dilations[axis] + 1;
        expected[2 + axis] = padded < extent ? 0 : (padded - extent) / strides[axis] + 1;
    }
    require(y.sizes == expected, BAD, "the output has the wrong shape");
}

float Convolution::sum(const void* input, const void* filters, Position position, bool tf32) const {
    auto [image, feature, row, column] = position;
    int64_t channels = w.sizes[1];
    int64_t features_per_group = w.sizes[0] / (x.sizes[1] / channels);
    int64_t first_channel = feature / features_per_group * channels;
    double sum = 0;
    for (int64_t down = 0; down < w.sizes[2]; down++) {
        for (int64_t across = 0; across < w.sizes[3]; across++) {
            int64_t x_row = row * strides[0] + down * dilations[0] - padding[0];
            int64_t x_column = column * strides[1] + across * dilations[1] - padding[1];
            if (x_row < 0 || x_row >= x.sizes[2] || x_column < 0 || x_column >= x.sizes[3]) {
                continue;
            }
            int64_t pixel = x.index({image, first_channel, x_row, x_column});
            int64_t tap = w.index({feature, 0, down, across});
            for (int64_t channel = 0; channel < channels; channel++) {
                float a = load(x.element, input, pixel + channel * x.strides[1]);
                float b = load(w.element, filters, tap + channel * w.strides[1]);
                sum += tf32 ? (double)round_to_tf32(a) * round_to_tf32(b) : (double)a * b;
            }
        }
    }
    return sum;
}

Pointwise::Pointwise(const Descriptor& operation)
    : x(linked_tensor(operation, CUDNN_ATTR_OPERATION_POINTWISE_XDESC)),
      y(linked_tensor(operation, CUDNN_ATTR_OPERATION_POINTWISE_YDESC)) {
    const Descriptor& function = operation.linked(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
                                                  CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    int mode = function.one<int>(CUDNN_ATTR_POINTWISE_MODE);
    require(function.one<int>(CUDNN_ATTR_POINTWISE_MATH_PREC) == CUDNN_DATA_FLOAT &&
                (mode == CUDNN_POINTWISE_ADD || mode == CUDNN_POINTWISE_RELU_FWD),
            UNSUPPORTED, "only additions and ReLUs in f32 are emulated");
    require(mode == CUDNN_POINTWISE_ADD ||
                function.one<int>(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION) == CUDNN_PROPAGATE_NAN,
            UNSUPPORTED, "a ReLU must propagate NaN");
    require(x.sizes == y.sizes, BAD, "the input and the output differ in shape");
    if (mode == CUDNN_POINTWISE_ADD) {
        addend = linked_tensor(operation, CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
        for (int axis = 0; axis < 4; axis++) {
            require(addend->sizes[axis] == 1 || addend->sizes[axis] == x.sizes[axis], BAD,
                    "the addend does not broadcast");
        }
    }
}

OperationGraph::OperationGraph(const Descriptor& graph) : convolution(first_operation(graph)) {
    std::vector<void*> operations = graph.all<void*>(CUDNN_ATTR_OPERATIONGRAPH_OPS);
    for (size_t index = 1; index < operations.size(); index++) {
        Pointwise next(
            Descriptor::finished(operations[index], CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR));
        require(next.x.id == output().id && next.x.is_virtual && next.x.element == Element::F32,
                UNSUPPORTED, "only a chain of virtual tensors in f32 is emulated");
        epilogue.push_back(next);
    }
    std::map<int64_t, int> uses;
    for (const Tensor& operand : operands()) {
        require(!operand.is_virtual && ++uses[operand.id] == 1, BAD,
                "an operand of the graph is virtual, or shares its id");
    }
}

const Tensor& OperationGraph::output() const {
    return epilogue.empty() ? convolution.y : epilogue.back().y;
}

std::vector<Tensor> OperationGraph::operands() const {
    std::vector<Tensor> operands = {convolution.x, convolution.w, output()};
    for (const Pointwise& step : epilogue) {
        if (step.addend) {
            operands.push_back(*step.addend);
        }
    }
    return operands;
}

void OperationGraph::run(const Addresses& addresses, bool tf32) const {
    for (const Tensor& operand : operands()) {
        check_allocated("a tensor of cuDNN's", addresses.at(operand.id), operand.bytes());
    }
    const void* input = addresses.at(convolution.x.id);
    const void* filters = addresses.at(convolution.w.id);
    const Tensor& y = output();
    for (int64_t count = 0; count < y.sizes[0] * y.sizes[1] * y.sizes[2] * y.sizes[3]; count++) {
        Position position = position_at(count, y.sizes);
        float value = convolution.sum(input, filters, position, tf32);
        for (const Pointwise& step : epilogue) {
            if (const auto& addend = step.addend) {
                value += load(addend->element, addresses.at(addend->id), addend->index(position));
            } else if (value < 0) {
                value = 0;
            }
        }
        store(y.element, addresses.at(y.id), y.index(position), value);
    }
}

} // namespace emulator
