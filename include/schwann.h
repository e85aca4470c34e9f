// The C interface of schwann, and that of its custom operators, which need only this file.
//
// Any thread may call any function, also at the same time on one model. A function that fails changes none of its
// results, but may have written to the memory of outputs. Names and paths end in a zero byte.
//
// Generated from crates/api/capi and crates/api/schwann: `cargo test -p schwann-capi` rewrites it.

#ifndef SCHWANN_H
#define SCHWANN_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

// The most axes of a tensor.
#define SCHWANN_MAX_RANK 32

// How a call ended. Later releases may add to these.
typedef enum SchwannStatus {
    // It worked.
    SCHWANN_STATUS_OK = 0,
    // A pointer is null, or an option or a variable of the environment cannot be used.
    SCHWANN_STATUS_BAD_ARGUMENT = 1,
    // The model or a library of operators is missing, damaged or unsupported.
    SCHWANN_STATUS_BAD_MODEL = 2,
    // The tensors do not suit the model.
    SCHWANN_STATUS_BAD_INPUT = 3,
    // The system refused memory, a file or cores.
    SCHWANN_STATUS_NO_RESOURCE = 4,
    // The run took longer than its timeout.
    SCHWANN_STATUS_TIMEOUT = 5,
    // An output holds NaN, and that is checked.
    SCHWANN_STATUS_NAN = 6,
    // schwann has a bug.
    SCHWANN_STATUS_BUG = 7,
} SchwannStatus;

// A model that is ready to run.
typedef struct SchwannModel SchwannModel;

// A run that has been submitted.
typedef struct SchwannPending SchwannPending;

// An option, as on the command line.
//
//     device                            cpu, gpu or gpu:N
//     threads, replicas, stages         a number
//     tp_degree                         a number
//     cores                             a list, such as 0-3,6
//     timeout                           seconds
//     dynamic_batch, check_nan, cache   true or false
//     operators                         the path of a library; it may be repeated
//     dim                               NAME=SIZE or NAME=LOWEST..HIGHEST; it may be repeated
//     auto_cast, auto_cast_type, weights, target
typedef struct SchwannOption {
    // Its name.
    const char *name;
    // Its value.
    const char *value;
} SchwannOption;

// An element type. The numbers are ONNX's. Its types that have no constant here are valid too, and
// take a byte for each element.
typedef int32_t SchwannDType;

// A dense array in row-major order, in memory that it only points to.
typedef struct SchwannTensor {
    // The tensor's name in the model.
    const char *name;
    // The element type.
    SchwannDType dtype;
    // The number of axes.
    size_t rank;
    // The size of each axis. A negative size is not known before a run.
    int64_t shape[SCHWANN_MAX_RANK];
    // The elements.
    void *data;
    // The size of the memory at `data`, which may be more than the elements need.
    size_t bytes;
} SchwannTensor;

// Processes the items from `begin` up to `end`, for `parallel_for`.
typedef void (*SchwannWork)(void *context, size_t begin, size_t end);

// What a custom operator is given. It is valid until the operator returns.
typedef struct SchwannCall {
    // The node's inputs, for reading only. They have no names.
    const struct SchwannTensor *inputs;
    // The number of inputs.
    size_t input_count;
    // The node's outputs.
    struct SchwannTensor *outputs;
    // The number of outputs.
    size_t output_count;
    // The node's attributes by name: floats as `float`, integers as `int64_t`, a string as its
    // bytes without a zero byte.
    const struct SchwannTensor *attributes;
    // The number of attributes.
    size_t attribute_count;
    // Calls `work` on the model's threads, for chunks of `grain` items that cover `count`, and
    // waits for them all.
    void (*parallel_for)(const struct SchwannCall *call, size_t count, size_t grain, SchwannWork work, void *context);
    // The most threads that `parallel_for` uses.
    size_t threads;
    // The operator's `context`.
    void *context;
} SchwannCall;

// Gives null on success, or a message that stays valid until this thread's next call. It must not
// throw.
typedef const char *(*SchwannFunction)(const struct SchwannCall *call);

// A custom operator. Several threads may call its functions at once.
typedef struct SchwannOperator {
    // The ONNX domain of its nodes.
    const char *domain;
    // The operator type of its nodes.
    const char *name;
    // Sets the `dtype`, `rank` and `shape` of each output. Only attributes have data.
    //
    // It is called in each run, and once while compiling, when some sizes are still negative. An
    // output size that copies one of those stays equal to it. For any other size that is not
    // known yet, give -1.
    SchwannFunction shape;
    // Writes all elements of each output. All data is aligned for its type.
    SchwannFunction compute;
    // Any pointer, which each call gets as its `context`.
    void *context;
} SchwannOperator;

// `float`.
#define SCHWANN_FLOAT32 1

// `uint8_t`.
#define SCHWANN_UINT8 2

// `int8_t`.
#define SCHWANN_INT8 3

// `uint16_t`.
#define SCHWANN_UINT16 4

// `int16_t`.
#define SCHWANN_INT16 5

// `int32_t`.
#define SCHWANN_INT32 6

// `int64_t`.
#define SCHWANN_INT64 7

// A byte that is 0 or 1.
#define SCHWANN_BOOL 9

// IEEE half precision.
#define SCHWANN_FLOAT16 10

// `double`.
#define SCHWANN_FLOAT64 11

// `uint32_t`.
#define SCHWANN_UINT32 12

// `uint64_t`.
#define SCHWANN_UINT64 13

// The upper half of a `float`.
#define SCHWANN_BFLOAT16 16

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of the library, such as "1.2.3".
const char *schwann_version(void);

// Opens an artifact, or compiles an ONNX file or the folder of an encoder through the cache.
enum SchwannStatus schwann_load(const char *path,
                                const struct SchwannOption *options,
                                size_t option_count,
                                struct SchwannModel **model);

// Like `schwann_load`, for the contents of an artifact or an ONNX file. They may be freed afterwards.
enum SchwannStatus schwann_load_bytes(const void *data,
                                      size_t bytes,
                                      const struct SchwannOption *options,
                                      size_t option_count,
                                      struct SchwannModel **model);

// Writes the model as one artifact. An existing file is replaced in one step, or not at all.
enum SchwannStatus schwann_save(const struct SchwannModel *model, const char *path);

// Frees a model that no call is using, or does nothing with null. Its submitted runs go on.
void schwann_unload(struct SchwannModel *model);

// The name, type and shape of each input, valid as long as the model is. Their number goes to `count`.
const struct SchwannTensor *schwann_inputs(const struct SchwannModel *model, size_t *count);

// The same for the outputs.
const struct SchwannTensor *schwann_outputs(const struct SchwannModel *model, size_t *count);

// Computes the `outputs` that are named, and sets their `dtype`, `rank` and `shape`. Inputs are read where they are.
//
// An output that has `data` is computed there, within its `bytes`. Any other gets memory, which `schwann_free` frees.
enum SchwannStatus schwann_run(const struct SchwannModel *model,
                               const struct SchwannTensor *inputs,
                               size_t input_count,
                               struct SchwannTensor *outputs,
                               size_t output_count);

// Starts a run on a copy of `inputs`, and returns at once. Runs that wait together are joined if that cannot change
// their outputs. Pass `pending` to either `schwann_wait` or `schwann_cancel`.
enum SchwannStatus schwann_submit(const struct SchwannModel *model,
                                  const struct SchwannTensor *inputs,
                                  size_t input_count,
                                  struct SchwannPending **pending);

// Waits for a submitted run, and gives its `outputs` as `schwann_run` does. It frees `pending`, even if it fails.
enum SchwannStatus schwann_wait(struct SchwannPending *pending, struct SchwannTensor *outputs, size_t output_count);

// Gives up a submitted run and frees `pending`, or does nothing with null.
void schwann_cancel(struct SchwannPending *pending);

// Frees the memory that schwann gave an output, and clears its `data` and `bytes`.
void schwann_free(struct SchwannTensor *output);

// The message of this thread's last failure, which names the cause and the remedy. It is valid until the next one.
const char *schwann_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SCHWANN_H */


#ifndef SCHWANN_OPERATORS_H
#define SCHWANN_OPERATORS_H

#ifdef __cplusplus
extern "C"
#endif
// What a library of custom operators defines: its table, which ends with an entry whose name is null.
__attribute__((visibility("default"))) const SchwannOperator *schwann_operators_v1(void);

// The number of elements.
static inline size_t schwann_count(const SchwannTensor *tensor) {
    size_t count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->shape[axis];
    return count;
}

// The data of the node's attribute with this name and type; null if there is none, or it has no elements.
static inline const void *schwann_attribute(const SchwannCall *call, const char *name, SchwannDType dtype) {
    for (size_t place = 0; place < call->attribute_count; place++) {
        const SchwannTensor *own = &call->attributes[place];
        if (strcmp(own->name, name) == 0 && own->dtype == dtype && own->bytes > 0) return own->data;
    }
    return NULL;
}

#endif  // SCHWANN_OPERATORS_H
