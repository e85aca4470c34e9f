// cuBLASLt's matrix product, for column-major floats with sums in f32.

#include "../memory.h"
#include "allocations.h"
#include "card.h"
#include "elements.h"
#include "streams.h"

#include <array>
#include <cublasLt.h>
#include <vector>

using namespace emulator;

namespace {

constexpr int INVALID = CUBLAS_STATUS_INVALID_VALUE;
constexpr int UNSUPPORTED = CUBLAS_STATUS_NOT_SUPPORTED;

constexpr uint32_t WIDEST_ACCESS = 16;
constexpr size_t WORKSPACE_ALIGNMENT = 256;
constexpr uint64_t WANTED_WORKSPACE_BYTES = 4096;

struct Library {};

struct Operation {
    cublasComputeType_t compute;
    int32_t transpose_a = CUBLAS_OP_N;
    int32_t transpose_b = CUBLAS_OP_N;
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    const void* bias = nullptr;

    bool has_bias() const { return epilogue & CUBLASLT_EPILOGUE_BIAS; }
    uint32_t activation() const { return epilogue & ~CUBLASLT_EPILOGUE_BIAS; }
};

struct Layout {
    Element element;
    int64_t rows;
    int64_t columns;
    int64_t leading;
    int32_t batches = 1;
    int64_t batch_stride = 0;

    int64_t index(int64_t batch, int64_t row, int64_t column) const {
        return batch * batch_stride + column * leading + row;
    }

    size_t bytes() const {
        return (index(batches - 1, rows - 1, columns - 1) + 1) * size_of(element);
    }
};

// What the heuristic was promised, which its algorithm relies on.
struct Preference {
    uint64_t workspace_bytes = 0;
    // Of A, B, C and D.
    std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
    uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
};

static_assert(sizeof(Preference) <= sizeof(cublasLtMatmulAlgo_t));

using Libraries = Handles<Library, CUBLAS_STATUS_NOT_INITIALIZED>;
using Operations = Handles<Operation, INVALID>;
using Layouts = Handles<Layout, INVALID>;
using Preferences = Handles<Preference, INVALID>;

struct Product {
    Operation operation;
    Layout a, b, c, d;

    int64_t terms() const { return operation.transpose_a ? a.rows : a.columns; }
};

struct Operands {
    float alpha, beta;
    const void *a, *b, *c;
    void* d;
    Span workspace;
};

template <class T> void assign(T& field, const void* value, size_t bytes) {
    require(value && bytes == sizeof field, INVALID, "the value has not the attribute's size");
    std::memcpy(&field, value, bytes);
}

Element element_of(cudaDataType type) {
    if (type == CUDA_R_8F_E4M3) {
        return Element::Fp8;
    }
    require(type == CUDA_R_32F || type == CUDA_R_16BF || type == CUDA_R_16F, UNSUPPORTED,
            "the type is not emulated");
    return type == CUDA_R_32F ? Element::F32 : type == CUDA_R_16BF ? Element::Bf16 : Element::Fp16;
}

void check_shapes(const Product& product) {
    const auto& [operation, a, b, c, d] = product;
    for (const Layout& layout : {a, b, c, d}) {
        require(layout.rows > 0 && layout.columns > 0 && layout.batches > 0, INVALID,
                "a matrix is empty");
        require(layout.leading >= layout.rows, INVALID, "a leading dimension is too small");
        require(layout.batches == d.batches, INVALID, "the batch counts differ");
        require(layout.batch_stride >= 0, UNSUPPORTED, "negative strides are not emulated");
    }
    require((operation.transpose_a ? a.columns : a.rows) == d.rows &&
                (operation.transpose_b ? b.rows : b.columns) == d.columns &&
                (operation.transpose_b ? b.columns : b.rows) == product.terms() &&
                c.rows == d.rows && c.columns == d.columns,
            INVALID, "the shapes do not match");
    require(d.batches == 1 || d.batch_stride > 0, INVALID, "the batches of D overlap");
}

void check_fp8(const Product& product) {
    const auto& [operation, a, b, c, d] = product;
    require(10 * card().major + card().minor >= 89, UNSUPPORTED, "FP8 needs capability 8.9");
    require(operation.transpose_a && !operation.transpose_b, UNSUPPORTED,
            "FP8 needs A transposed, and B not");
    require(operation.compute == CUBLAS_COMPUTE_32F, UNSUPPORTED, "FP8 needs CUBLAS_COMPUTE_32F");
    for (const Layout& layout : {a, b, c, d}) {
        for (int64_t count : {layout.rows, layout.leading, layout.batch_stride}) {
            require(count * size_of(layout.element) % WIDEST_ACCESS == 0, UNSUPPORTED,
                    "FP8 needs columns and strides that are multiples of 16 bytes");
        }
    }
    // A bias would not have the type of D.
    require(d.element != Element::Fp8 && !operation.has_bias(), UNSUPPORTED,
            "an output in FP8, or a bias with FP8, is not emulated");
}

Product describe(cublasLtHandle_t library, cublasLtMatmulDesc_t operation_handle,
                 std::array<cublasLtMatrixLayout_t, 4> layouts) {
    require_context(CUBLAS_STATUS_NOT_INITIALIZED);
    Libraries::get(library);
    Product product = {*Operations::get(operation_handle), *Layouts::get(layouts[0]),
                       *Layouts::get(layouts[1]), *Layouts::get(layouts[2]),
                       *Layouts::get(layouts[3])};
    check_shapes(product);
    const auto& [operation, a, b, c, d] = product;
    if (a.element == Element::Fp8) {
        check_fp8(product);
    }
    require(a.element == b.element && c.element == d.element &&
                (d.element == a.element || d.element == Element::F32 || a.element == Element::Fp8),
            UNSUPPORTED, "cuBLASLt has no product of these types");
    require(operation.compute != CUBLAS_COMPUTE_32F_FAST_TF32 || a.element == Element::F32,
            UNSUPPORTED, "TF32 is only for f32 matrices");
    uint32_t activation = operation.activation();
    require(operation.epilogue == CUBLASLT_EPILOGUE_BIAS ||
                operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT ||
                activation == CUBLASLT_EPILOGUE_RELU || activation == CUBLASLT_EPILOGUE_GELU,
            UNSUPPORTED, "the epilogue is not emulated");
    return product;
}

void check_operands(const Product& product, const Operands& operands, const Preference& promised) {
    auto is_aligned = [&](const void* pointer, int operand, const Layout& layout) {
        size_t alignment = std::min(promised.alignments[operand], WIDEST_ACCESS);
        return (uintptr_t)pointer % std::max(alignment, size_of(layout.element)) == 0;
    };
    require(is_aligned(operands.a, 0, product.a) && is_aligned(operands.b, 1, product.b) &&
                is_aligned(operands.c, 2, product.c) && is_aligned(operands.d, 3, product.d),
            UNSUPPORTED, "a matrix is less aligned than the heuristic was told");
    if (product.operation.has_bias()) {
        require(product.operation.bias, INVALID, "the epilogue has no bias");
        require(is_aligned(product.operation.bias, 3, product.d), UNSUPPORTED,
                "the bias is less aligned than the heuristic was told that D is");
    }
    require(operands.c != operands.d || (product.c.leading == product.d.leading &&
                                         product.c.batch_stride == product.d.batch_stride),
            INVALID, "C is D, but their layouts differ");
    require((uintptr_t)operands.workspace.start % WORKSPACE_ALIGNMENT == 0, INVALID,
            "the workspace is not aligned to 256 bytes");
}

void check_memory(const Product& product, const Operands& operands) {
    check_allocated("cuBLASLt's A", operands.a, product.a.bytes());
    check_allocated("cuBLASLt's B", operands.b, product.b.bytes());
    check_allocated("cuBLASLt's D", operands.d, product.d.bytes());
    if (operands.beta != 0) {
        check_allocated("cuBLASLt's C", operands.c, product.c.bytes());
    }
    if (product.operation.has_bias()) {
        size_t bytes = product.d.rows * size_of(product.d.element);
        check_allocated("cuBLASLt's bias", product.operation.bias, bytes);
    }
    if (operands.workspace.size > 0) {
        check_allocated("cuBLASLt's workspace", operands.workspace.start, operands.workspace.size);
    }
}

// One matrix of a batch as floats, with the terms of each sum next to each other.
std::vector<float> gather(const Layout& layout, const void* base, int64_t batch,
                          bool terms_are_rows, bool tf32) {
    std::vector<float> values(layout.rows * layout.columns);
    for (int64_t column = 0; column < layout.columns; column++) {
        for (int64_t row = 0; row < layout.rows; row++) {
            float value = load(layout.element, base, layout.index(batch, row, column));
            int64_t at =
                terms_are_rows ? column * layout.rows + row : row * layout.columns + column;
            values[at] = tf32 ? round_to_tf32(value) : value;
        }
    }
    return values;
}

float activate(uint32_t activation, float x) {
    if (activation == CUBLASLT_EPILOGUE_RELU) {
        return std::fmax(x, 0.0f);
    }
    if (activation == CUBLASLT_EPILOGUE_GELU) {
        return 0.5 * x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    }
    return x;
}

void multiply(const Product& product, const Operands& operands, int64_t batch) {
    const auto& [operation, a, b, c, d] = product;
    bool tf32 = operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    std::vector<float> left = gather(a, operands.a, batch, operation.transpose_a, tf32);
    std::vector<float> right = gather(b, operands.b, batch, !operation.transpose_b, tf32);
    int64_t terms = product.terms();
    for (int64_t column = 0; column < d.columns; column++) {
        for (int64_t row = 0; row < d.rows; row++) {
            double sum = 0;
            for (int64_t term = 0; term < terms; term++) {
                sum += (double)left[row * terms + term] * right[column * terms + term];
            }
            float value = operands.alpha * (float)sum;
            if (operands.beta != 0) {
                value += operands.beta * load(c.element, operands.c, c.index(batch, row, column));
            }
            if (operation.has_bias()) {
                value += load(d.element, operation.bias, row);
            }
            value = activate(operation.activation(), value);
            store(d.element, operands.d, d.index(batch, row, column), value);
        }
    }
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* library) {
    return call<cublasStatus_t>(__func__, [&] {
        require_context(CUBLAS_STATUS_NOT_INITIALIZED);
        Libraries::create(library);
    });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t library) {
    return call<cublasStatus_t>(__func__, [&] { Libraries::destroy(library); });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
    return call<cublasStatus_t>(__func__, [&] {
        require(compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_PEDANTIC ||
                    compute == CUBLAS_COMPUTE_32F_FAST_TF32,
                UNSUPPORTED, "the compute type is not emulated");
        require(scale == CUDA_R_32F, INVALID, "sums in f32 need scales in f32");
        Operations::create(operation, Operation{compute});
    });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
    return call<cublasStatus_t>(__func__, [&] { Operations::destroy(operation); });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
    return call<cublasStatus_t>(__func__, [&] {
        Operation& operation = *Operations::get(handle);
        switch (attribute) {
        case CUBLASLT_MATMUL_DESC_TRANSA:
            return assign(operation.transpose_a, value, bytes);
        case CUBLASLT_MATMUL_DESC_TRANSB:
            return assign(operation.transpose_b, value, bytes);
        case CUBLASLT_MATMUL_DESC_EPILOGUE:
            return assign(operation.epilogue, value, bytes);
        case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
            return assign(operation.bias, value, bytes);
        default:
            throw Refusal{UNSUPPORTED, "the attribute is not emulated"};
        }
    });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
    return call<cublasStatus_t>(__func__, [&] {
        Layouts::create(layout, Layout{element_of(type), (int64_t)rows, (int64_t)columns, leading});
    });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return call<cublasStatus_t>(__func__, [&] { Layouts::destroy(layout); });
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
    return call<cublasStatus_t>(__func__, [&] {
        Layout& layout = *Layouts::get(handle);
        switch (attribute) {
        case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT:
            return assign(layout.batches, value, bytes);
        case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
            return assign(layout.batch_stride, value, bytes);
        default:
            throw Refusal{UNSUPPORTED, "the attribute is not emulated"};
        }
    });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
    return call<cublasStatus_t>(__func__, [&] { Preferences::create(preference); });
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    return call<cublasStatus_t>(__func__, [&] { Preferences::destroy(preference); });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
    return call<cublasStatus_t>(__func__, [&] {
        Preference& preference = *Preferences::get(handle);
        switch (attribute) {
        case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
            return assign(preference.workspace_bytes, value, bytes);
        case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
            return assign(preference.reduction_schemes, value, bytes);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
            return assign(preference.alignments[0], value, bytes);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
            return assign(preference.alignments[1], value, bytes);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
            return assign(preference.alignments[2], value, bytes);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
            return assign(preference.alignments[3], value, bytes);
        default:
            throw Refusal{UNSUPPORTED, "the attribute is not emulated"};
        }
    });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t library,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* returned) {
    return call<cublasStatus_t>(__func__, [&] {
        *returned = 0;
        require(requested > 0, INVALID, "no algorithm is requested");
        Product product = describe(library, operation, {a, b, c, d});
        Preference promised = *Preferences::get(preference);
        for (uint32_t alignment : promised.alignments) {
            require(product.a.element != Element::Fp8 || alignment >= WIDEST_ACCESS, UNSUPPORTED,
                    "FP8 needs matrices that are aligned to 16 bytes");
        }
        promised.workspace_bytes = std::min(promised.workspace_bytes, WANTED_WORKSPACE_BYTES);
        results[0] = {};
        std::memcpy(&results[0].algo, &promised, sizeof promised);
        results[0].workspaceSize = promised.workspace_bytes;
        *returned = 1;
    });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t library, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    return call<cublasStatus_t>(__func__, [&] {
        Product product = describe(library, operation, {a_layout, b_layout, c_layout, d_layout});
        Preference promised;
        if (algorithm) {
            std::memcpy((void*)&promised, algorithm, sizeof promised);
        }
        require(workspace_bytes >= promised.workspace_bytes, INVALID, "the workspace is too small");
        Span used = {(uint8_t*)workspace, promised.workspace_bytes};
        Operands operands = {*(const float*)alpha, *(const float*)beta, a, b, c, d, used};
        check_operands(product, operands, promised);
        enqueue(stream, [product, operands] {
            check_memory(product, operands);
            std::fill(operands.workspace.start, operands.workspace.end(), GARBAGE);
            for (int64_t batch = 0; batch < product.d.batches; batch++) {
                multiply(product, operands, batch);
            }
        });
    });
}
