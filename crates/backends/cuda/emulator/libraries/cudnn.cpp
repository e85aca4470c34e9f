// cuDNN's graph API.

#include "../memory.h"
#include "allocations.h"
#include "card.h"
#include "cudnn_convolution.h"
#include "streams.h"

using namespace emulator;

namespace {

constexpr int BAD = CUDNN_STATUS_BAD_PARAM;
constexpr int UNSUPPORTED = CUDNN_STATUS_NOT_SUPPORTED;

constexpr int64_t WORKSPACE_BYTES = 4096;
constexpr int64_t WIDEST_ACCESS = 16;

// The engine on tensor cores rounds f32 to TF32.
enum Engine : int64_t { TENSOR_CORES, PLAIN };

struct Library {
    CUstream stream = nullptr;
};

using Libraries = Handles<Library, BAD>;

struct Attribute {
    cudnnBackendDescriptorType_t owner;
    cudnnBackendAttributeType_t type;
};

#define SETTABLE(owner, name, type)                                                                \
    {CUDNN_ATTR_##owner##_##name, {CUDNN_BACKEND_##owner##_DESCRIPTOR, CUDNN_TYPE_##type}}

const std::map<Descriptor::Name, Attribute> SETTABLE_ATTRIBUTES = {
    SETTABLE(TENSOR, BYTE_ALIGNMENT, INT64),
    SETTABLE(TENSOR, DATA_TYPE, DATA_TYPE),
    SETTABLE(TENSOR, DIMENSIONS, INT64),
    SETTABLE(TENSOR, IS_VIRTUAL, BOOLEAN),
    SETTABLE(TENSOR, STRIDES, INT64),
    SETTABLE(TENSOR, UNIQUE_ID, INT64),
    SETTABLE(CONVOLUTION, COMP_TYPE, DATA_TYPE),
    SETTABLE(CONVOLUTION, CONV_MODE, CONVOLUTION_MODE),
    SETTABLE(CONVOLUTION, DILATIONS, INT64),
    SETTABLE(CONVOLUTION, FILTER_STRIDES, INT64),
    SETTABLE(CONVOLUTION, POST_PADDINGS, INT64),
    SETTABLE(CONVOLUTION, PRE_PADDINGS, INT64),
    SETTABLE(CONVOLUTION, SPATIAL_DIMS, INT64),
    SETTABLE(POINTWISE, MATH_PREC, DATA_TYPE),
    SETTABLE(POINTWISE, MODE, POINTWISE_MODE),
    SETTABLE(POINTWISE, NAN_PROPAGATION, NAN_PROPOGATION),
    SETTABLE(OPERATION_CONVOLUTION_FORWARD, ALPHA, FLOAT),
    SETTABLE(OPERATION_CONVOLUTION_FORWARD, BETA, FLOAT),
    SETTABLE(OPERATION_CONVOLUTION_FORWARD, CONV_DESC, BACKEND_DESCRIPTOR),
    SETTABLE(OPERATION_CONVOLUTION_FORWARD, W, BACKEND_DESCRIPTOR),
    SETTABLE(OPERATION_CONVOLUTION_FORWARD, X, BACKEND_DESCRIPTOR),
    SETTABLE(OPERATION_CONVOLUTION_FORWARD, Y, BACKEND_DESCRIPTOR),
    SETTABLE(OPERATION_POINTWISE, BDESC, BACKEND_DESCRIPTOR),
    SETTABLE(OPERATION_POINTWISE, PW_DESCRIPTOR, BACKEND_DESCRIPTOR),
    SETTABLE(OPERATION_POINTWISE, XDESC, BACKEND_DESCRIPTOR),
    SETTABLE(OPERATION_POINTWISE, YDESC, BACKEND_DESCRIPTOR),
    SETTABLE(OPERATIONGRAPH, HANDLE, HANDLE),
    SETTABLE(OPERATIONGRAPH, OPS, BACKEND_DESCRIPTOR),
    SETTABLE(ENGINEHEUR, MODE, HEUR_MODE),
    SETTABLE(ENGINEHEUR, OPERATION_GRAPH, BACKEND_DESCRIPTOR),
    SETTABLE(EXECUTION_PLAN, ENGINE_CONFIG, BACKEND_DESCRIPTOR),
    SETTABLE(EXECUTION_PLAN, HANDLE, HANDLE),
    SETTABLE(VARIANT_PACK, DATA_POINTERS, VOID_PTR),
    SETTABLE(VARIANT_PACK, UNIQUE_IDS, INT64),
    SETTABLE(VARIANT_PACK, WORKSPACE, VOID_PTR),
};

size_t value_bytes(cudnnBackendAttributeType_t type) {
    switch (type) {
    case CUDNN_TYPE_BOOLEAN:
        return 1;
    case CUDNN_TYPE_BACKEND_DESCRIPTOR:
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_VOID_PTR:
        return 8;
    default:
        return 4;
    }
}

OperationGraph linked_graph(const Descriptor& descriptor, Descriptor::Name name) {
    return OperationGraph(descriptor.linked(name, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR));
}

// As in cuDNN, tensor cores need aligned groups of channels, and only they can change the type.
std::vector<Engine> engines_for(const OperationGraph& graph) {
    const Tensor& filters = graph.convolution.w;
    bool aligned = filters.sizes[0] * size_of(filters.element) % WIDEST_ACCESS == 0 &&
                   filters.sizes[1] * size_of(filters.element) % WIDEST_ACCESS == 0;
    bool one_type = true;
    for (const Tensor& operand : graph.operands()) {
        aligned &= operand.alignment >= WIDEST_ACCESS && operand.strides[1] == 1;
        one_type &= operand.element == filters.element;
    }
    std::vector<Engine> engines;
    if (aligned && graph.convolution.x.element == filters.element) {
        engines.push_back(TENSOR_CORES);
    }
    if (one_type) {
        engines.push_back(PLAIN);
    }
    return engines;
}

// An engine has no knobs here, so its configuration holds the engine's own attributes.
const Descriptor& engine_of(const Descriptor& plan) {
    return plan.linked(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
}

Addresses addresses_in(const Descriptor& pack) {
    auto ids = pack.all<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    auto pointers = pack.all<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
    require(ids.size() == pointers.size(), BAD, "there are not as many ids as pointers");
    Addresses addresses;
    for (size_t index = 0; index < ids.size(); index++) {
        addresses[ids[index]] = pointers[index];
    }
    return addresses;
}

// Reading a descriptor checks it. A window and a function are read with their operation.
void check(const Descriptor& descriptor) {
    switch (descriptor.kind) {
    case CUDNN_BACKEND_TENSOR_DESCRIPTOR:
        Tensor{descriptor};
        break;
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
        Convolution{descriptor};
        break;
    case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
        Pointwise{descriptor};
        break;
    case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR:
        Libraries::get(descriptor.one<void*>(CUDNN_ATTR_OPERATIONGRAPH_HANDLE));
        OperationGraph{descriptor};
        break;
    case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR:
        descriptor.one<cudnnBackendHeurMode_t>(CUDNN_ATTR_ENGINEHEUR_MODE);
        linked_graph(descriptor, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
        break;
    case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR:
        require_context(CUDNN_STATUS_NOT_INITIALIZED);
        Libraries::get(descriptor.one<void*>(CUDNN_ATTR_EXECUTION_PLAN_HANDLE));
        engine_of(descriptor);
        break;
    case CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR:
        addresses_in(descriptor);
        break;
    default:
        break;
    }
}

// The caller's side of `cudnnBackendGetAttribute`.
struct Reply {
    const Descriptor& descriptor;
    cudnnBackendAttributeType_t type;
    int64_t room;
    int64_t* count;
    void* values;

    void expect(Attribute attribute) const {
        require(descriptor.kind == attribute.owner && type == attribute.type, BAD,
                "the descriptor has no such attribute of that type");
    }

    // With no room, the caller learns how many values there are.
    int64_t reserve(int64_t available) const {
        int64_t given = std::min(room, available);
        if (count) {
            *count = room == 0 ? available : given;
        }
        return given;
    }

    template <class T> void give(const std::vector<T>& answer) const {
        std::copy_n(answer.begin(), reserve(answer.size()), (T*)values);
    }

    // The caller has created the descriptors, and they are filled in.
    void give(const std::vector<Descriptor>& answer) const {
        int64_t given = reserve(answer.size());
        for (int64_t index = 0; index < given; index++) {
            Descriptor& target = *Descriptors::get(((void**)values)[index]);
            require(target.kind == answer[index].kind, BAD, "a descriptor is of the wrong kind");
            target = answer[index];
        }
    }
};

std::vector<Descriptor> configurations(const Descriptor& heuristic) {
    Descriptor::Name graph = CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH;
    std::vector<Descriptor> configurations;
    for (Engine engine : engines_for(linked_graph(heuristic, graph))) {
        Descriptor configuration = {CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, true};
        configuration.set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, heuristic.all<void*>(graph));
        configuration.set<Engine>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, {engine});
        configurations.push_back(configuration);
    }
    return configurations;
}

void answer(Descriptor::Name name, const Reply& reply) {
    const Descriptor& descriptor = reply.descriptor;
    switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
        reply.expect({CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, CUDNN_TYPE_BACKEND_DESCRIPTOR});
        return reply.give(configurations(descriptor));
    case CUDNN_ATTR_ENGINECFG_ENGINE:
        reply.expect({CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, CUDNN_TYPE_BACKEND_DESCRIPTOR});
        return reply.give(
            {Descriptor{CUDNN_BACKEND_ENGINE_DESCRIPTOR, true, descriptor.attributes}});
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
        reply.expect({CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_TYPE_INT64});
        return reply.give(descriptor.all<Engine>(name));
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
        reply.expect({CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_TYPE_NUMERICAL_NOTE});
        if (descriptor.one<Engine>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == TENSOR_CORES) {
            return reply.give<cudnnBackendNumericalNote_t>({CUDNN_NUMERICAL_NOTE_TENSOR_CORE});
        }
        return reply.give<cudnnBackendNumericalNote_t>({});
    case CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE:
        reply.expect({CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_TYPE_BEHAVIOR_NOTE});
        return reply.give<cudnnBackendBehaviorNote_t>({});
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
        reply.expect({CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, CUDNN_TYPE_INT64});
        return reply.give<int64_t>({WORKSPACE_BYTES});
    default:
        throw Refusal{UNSUPPORTED, "the attribute is not emulated"};
    }
}

} // namespace

cudnnStatus_t cudnnCreate(cudnnHandle_t* library) {
    return call<cudnnStatus_t>(__func__, [&] {
        require_context(CUDNN_STATUS_NOT_INITIALIZED);
        Libraries::create(library);
    });
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t library) {
    return call<cudnnStatus_t>(__func__, [&] { Libraries::destroy(library); });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t library, cudaStream_t stream) {
    return call<cudnnStatus_t>(__func__, [&] { Libraries::get(library)->stream = stream; });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                                           cudnnBackendDescriptor_t* handle) {
    return call<cudnnStatus_t>(__func__, [&] { Descriptors::create(handle, Descriptor{kind}); });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
    return call<cudnnStatus_t>(__func__, [&] { Descriptors::destroy(handle); });
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, Descriptor::Name name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
    return call<cudnnStatus_t>(__func__, [&] {
        Descriptor& descriptor = *Descriptors::get(handle);
        require(!descriptor.finalized, BAD, "the descriptor is finalized");
        auto found = SETTABLE_ATTRIBUTES.find(name);
        require(found != SETTABLE_ATTRIBUTES.end(), UNSUPPORTED, "the attribute is not emulated");
        require(found->second.owner == descriptor.kind && found->second.type == type, BAD,
                "the descriptor has no such attribute of that type");
        require(values && count > 0, BAD, "there are no values");
        descriptor.attributes[name].assign((const char*)values, count * value_bytes(type));
    });
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
    return call<cudnnStatus_t>(__func__, [&] {
        Descriptor& descriptor = *Descriptors::get(handle);
        require(!descriptor.finalized, BAD, "the descriptor is already finalized");
        check(descriptor);
        descriptor.finalized = true;
    });
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle, Descriptor::Name name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
    return call<cudnnStatus_t>(__func__, [&] {
        const Descriptor& descriptor = *Descriptors::get(handle);
        require(descriptor.finalized, CUDNN_STATUS_NOT_INITIALIZED, "it is not finalized");
        answer(name, {descriptor, type, room, count, values});
    });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t library, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pack_handle) {
    return call<cudnnStatus_t>(__func__, [&] {
        require_context(CUDNN_STATUS_NOT_INITIALIZED);
        const Descriptor& engine =
            engine_of(Descriptor::finished(plan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR));
        OperationGraph graph = linked_graph(engine, CUDNN_ATTR_ENGINE_OPERATION_GRAPH);
        bool tf32 = engine.one<Engine>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == TENSOR_CORES &&
                    graph.convolution.x.element == Element::F32;

        const Descriptor& pack =
            Descriptor::finished(pack_handle, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
        Addresses addresses = addresses_in(pack);
        for (const Tensor& operand : graph.operands()) {
            require(addresses[operand.id], CUDNN_STATUS_BAD_PARAM_NULL_POINTER,
                    "a tensor has no address");
            require((uintptr_t)addresses[operand.id] % operand.alignment == 0,
                    CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER,
                    "a tensor is less aligned than its descriptor says");
        }
        void* workspace = pack.one<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
        require((uintptr_t)workspace % WIDEST_ACCESS == 0,
                CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER, "the workspace is misaligned");
        enqueue(Libraries::get(library)->stream, [=] {
            check_allocated("cuDNN's workspace", workspace, WORKSPACE_BYTES);
            std::memset(workspace, GARBAGE, WORKSPACE_BYTES);
            graph.run(addresses, tf32);
        });
    });
}
