// The C interface of schwann, and that of its custom operators, which need only this file.
//
// Any thread may call any function, also at the same time on one model. A function that fails changes none of its
// results, but may have written to the memory of outputs. Names and paths end in a zero byte.
//
// Generated from crates/api/capi and crates/api/schwann: `cargo test -p schwann-capi` rewrites it.

// The options of `schwann_load`, `schwann_load_bytes` and `schwann_llm_load`:
//
//   device = DEVICE
//       Where the model runs: cpu, gpu, cuda, or gpu:N or cuda:N as `schwann ls` numbers them. Default: cpu.
//   threads = N
//       The most threads for one run, or for each of its stages or ranks. Default: the physical cores that this process
//       may use.
//   cores = LIST
//       Keep to these of the process's cores, which count from 0, such as 0-3,6.
//   replicas = N
//       Divide the cores among this many replicas, which share one copy of the weights.
//   stages = N
//       Divide each replica into this many pipeline stages of about equal work.
//   tp_degree = N
//       Split each layer among this many tensor-parallel ranks: groups of cores, or the processes of an MPI job.
//   dynamic_batch = true|false
//       Let a model that was exported for a fixed batch take any number of rows. Default: false.
//   timeout = SECONDS
//       Give up a run that takes longer, its waiting included.
//   check_nan = true|false
//       Fail on NaN in an output, and name the first step that gave one. Default: false.
//   operators = LIBRARY
//       Run the code of this shared library for its custom operators. It may be repeated.
//   cache = true|false
//       Use the compile cache. Default: true.
//   target = native|portable|neon|neon-dotprod|neon-i8mm|avx2|avx2-vnni|avx512|avx512-vnni|avx512-bf16
//       The CPUs to pack an artifact's weights for; any other packs them again on loading. Default: native.
//   dim = NAME=SIZES
//       Allow only these sizes for an input axis, such as batch=1..64 (both ends included) or sequence=128. It may be
//       repeated.
//   auto_cast = none|matmult|all
//       Round the operands of the matmuls and convolutions with weights (matmult), or also of the others outside
//       attention (all). Default: as stored, or none; matmult with a type, an error budget or a quantized language
//       model.
//   auto_cast_type = auto|bf16|fp16|tf32|fp8_e4m3|int16|int8
//       The type that auto-cast rounds to; auto is int16 where that is faster, fp16 on tensor cores, or the fastest mix
//       within an error budget. Default: auto.
//   weights = f32|bf16|int8|int4
//       The format to store the large weights in. Default: f32, or as stored.
//   kv_cache = f32|bf16|int8
//       The type of a language model's KV cache; a narrower one decodes long contexts faster. Default: as stored; bf16
//       with quantized weights, or else f32.
//   samples = PATH
//       Measure the error against f32 on these inputs: a file of texts, an image, a .npz file, or a folder of them.
//   max_error = E
//       Keep the most sensitive layers wider, until the error on every sample is within this budget with a margin.
//   pooling = cls|max|mean|mean_sqrt_len_tokens|weightedmean|lasttoken
//       How the vectors of a text's tokens are pooled into one embedding. Default: the model's, or mean.
//   normalize = true|false
//       Whether to scale each embedding to length 1. Default: the model's.
//   max_length = N
//       Cut each text to this many tokens, special ones included. Default: the model's limit.
//   prefix = TEXT
//       Put this before each text, such as 'query: '. Default: the model's default prompt.

// The options of `schwann_llm_load` alone:
//
//   cache_tokens = N
//       The most tokens in a language model's KV cache, over all its sequences. Default: 16 whole contexts or one for
//       each thread, within a quarter of the memory that the weights leave (512 MiB on a GPU without CUDA) or 8,192
//       tokens if that is more.
//   prefix_cache = true|false
//       Let a prompt reuse the KV cache of an earlier prompt that has the same prefix. Default: true.
//   draft = DRAFTER
//       Speculative decoding, which changes no answer: auto, none, ngram, or a smaller language model with the same
//       vocabulary. Default: auto.

// The sampling options of `schwann_generate` and `schwann_chat`:
//
//   max_tokens = N
//       The most tokens of an output. Default: the model's, or until it ends or the context is full.
//   ignore_eos = true|false
//       Go on after an end token. Default: false.
//   stop = TEXT
//       End the output before this text. It may be repeated.
//   temperature = X
//       Divide the logits by this before sampling; 0 takes the likeliest token. Default: the model's; else 0, or 1 with
//       a filter, a seed or several outputs without beams.
//   top_k = K
//       Sample among this many of the likeliest tokens.
//   top_p = P
//       Sample among the fewest tokens that have this share of the probability that top-k leaves.
//   min_p = P
//       Sample among the tokens that have at least this share of the likeliest one's probability.
//   seed = N
//       Make sampling repeatable, whatever else is being generated.
//   repetition_penalty = X
//       Scale down the logits of the tokens in the prompt or the output, such as by 1.1.
//   presence_penalty = X
//       Subtract this from the logit of each token that is in the output.
//   frequency_penalty = X
//       Subtract this from a token's logit for each time that the token is in the output.
//   logprobs = N
//       Report each token's log-probability, and those of this many of the likeliest in its place.
//   outputs = N
//       Give this many outputs.
//   beams = N
//       Search for the likeliest outputs with this many beams.
//   length_penalty = X
//       Divide a beam's log-probability by its length to this power. Default: 1.
//   json_schema = SCHEMA
//       Answer with JSON that is valid under this JSON schema.

#ifndef SCHWANN_H
#define SCHWANN_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

// The most axes of a tensor.
#define SCHWANN_MAX_RANK 32

// How a call ended. Later releases may add to these.
typedef enum SchwannStatus {
    // The call succeeded.
    SCHWANN_STATUS_OK = 0,
    // A pointer is null, or an option or a variable of the environment cannot be used.
    SCHWANN_STATUS_BAD_ARGUMENT = 1,
    // The model or a library of operators is missing, damaged or unsupported.
    SCHWANN_STATUS_BAD_MODEL = 2,
    // The tensors or the prompt do not suit the model.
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

// Whether an output has ended, and why.
typedef enum SchwannFinish {
    // More chunks of this output follow.
    SCHWANN_FINISH_NONE = 0,
    // The model chose an end token, the text reached a stop string, or the JSON value is complete.
    SCHWANN_FINISH_STOP = 1,
    // The output has `max_tokens` tokens, or the context is full.
    SCHWANN_FINISH_LENGTH = 2,
} SchwannFinish;

// A language model with its KV cache. Prompts from several threads are batched together.
typedef struct SchwannLlm SchwannLlm;

// A model that is ready to run.
typedef struct SchwannModel SchwannModel;

// A run that has been submitted.
typedef struct SchwannPending SchwannPending;

// An option of a model or a sampling option. The top of this file lists both kinds.
typedef struct SchwannOption {
    // The option's name, such as "threads".
    const char *name;
    // The value as text, such as "2" or "true".
    const char *value;
} SchwannOption;

// A token with the natural logarithm of its probability, before any penalty, temperature or
// filter.
typedef struct SchwannCandidate {
    // The token's id.
    uint32_t token_id;
    // The token's log-probability.
    float logprob;
} SchwannCandidate;

// How likely a generated token was, and which tokens were likeliest in its place.
typedef struct SchwannLogprob {
    // The log-probability of the generated token.
    float logprob;
    // The likeliest tokens, the likeliest first.
    const struct SchwannCandidate *top;
    // The number of entries in `top`.
    size_t top_count;
} SchwannLogprob;

// The next piece of an output. The chunk and all that it points to last until the callback
// returns.
typedef struct SchwannChunk {
    // The output that the chunk belongs to, from 0. The option `outputs` asks for several.
    size_t output;
    // Whole UTF-8 characters, followed by a zero byte. The text may lag behind the tokens.
    const char *text;
    // The length of `text` without that zero byte. A model may generate zero bytes too.
    size_t text_bytes;
    // The new tokens.
    const uint32_t *token_ids;
    // The number of entries in `token_ids`.
    size_t token_count;
    // One entry for each token if the option `logprobs` is set, or else null.
    const struct SchwannLogprob *logprobs;
    // Set in the last chunk of an output.
    enum SchwannFinish finish;
} SchwannChunk;

// Receives each chunk, on the thread that generates. It returns 0 to go on, or any other number to
// stop, which is not a failure.
typedef int (*SchwannOnChunk)(void *context, const struct SchwannChunk *chunk);

// One turn of a conversation.
typedef struct SchwannMessage {
    // "system", "user", "assistant", "tool", or a role that the chat template names.
    const char *role;
    // The text of the turn, in UTF-8.
    const char *content;
} SchwannMessage;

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

// Opens a language model: a checkpoint folder, a GGUF file, an artifact of either, or a hub id.
enum SchwannStatus schwann_llm_load(const char *path,
                                    const struct SchwannOption *options,
                                    size_t option_count,
                                    struct SchwannLlm **llm);

// Frees a language model that no call is using, or does nothing with null.
void schwann_llm_unload(struct SchwannLlm *llm);

// Continues `prompt`, which is UTF-8, under the sampling `options`. It passes each chunk to
// `on_chunk` along with `context`, and returns when all outputs have ended or `on_chunk` stops it.
enum SchwannStatus schwann_generate(const struct SchwannLlm *llm,
                                    const char *prompt,
                                    const struct SchwannOption *options,
                                    size_t option_count,
                                    SchwannOnChunk on_chunk,
                                    void *context);

// Generates the assistant's next turn after `messages`, which the model's chat template lays out.
// The other parameters are those of `schwann_generate`.
enum SchwannStatus schwann_chat(const struct SchwannLlm *llm,
                                const struct SchwannMessage *messages,
                                size_t message_count,
                                const struct SchwannOption *options,
                                size_t option_count,
                                SchwannOnChunk on_chunk,
                                void *context);

// Opens an artifact, or compiles an ONNX file, the folder of an encoder or a hub id through the
// cache.
enum SchwannStatus schwann_load(const char *path,
                                const struct SchwannOption *options,
                                size_t option_count,
                                struct SchwannModel **model);

// Opens the contents of an artifact, or compiles those of an ONNX file through the cache. `data`
// may be freed afterwards.
enum SchwannStatus schwann_load_bytes(const void *data,
                                      size_t bytes,
                                      const struct SchwannOption *options,
                                      size_t option_count,
                                      struct SchwannModel **model);

// Writes the model as one artifact. An existing file is replaced in one step, or not at all.
enum SchwannStatus schwann_save(const struct SchwannModel *model, const char *path);

// Frees a model that no call is using, or does nothing with null. Its submitted runs go on.
void schwann_unload(struct SchwannModel *model);

// The name, type and shape of each input, valid as long as the model is. Their number goes to
// `count`.
const struct SchwannTensor *schwann_inputs(const struct SchwannModel *model, size_t *count);

// The name, type and shape of each output, valid as long as the model is. Their number goes to
// `count`.
const struct SchwannTensor *schwann_outputs(const struct SchwannModel *model, size_t *count);

// Computes the `outputs` that are named, and sets their `dtype`, `rank` and `shape`. Inputs are
// read where they are.
//
// An output that has `data` is computed there, within its `bytes`. Any other gets memory, which
// `schwann_free` frees.
enum SchwannStatus schwann_run(const struct SchwannModel *model,
                               const struct SchwannTensor *inputs,
                               size_t input_count,
                               struct SchwannTensor *outputs,
                               size_t output_count);

// Starts a run on a copy of `inputs`, and returns at once. Runs that wait together are joined if
// that cannot change their outputs. Pass `pending` to either `schwann_wait` or `schwann_cancel`.
enum SchwannStatus schwann_submit(const struct SchwannModel *model,
                                  const struct SchwannTensor *inputs,
                                  size_t input_count,
                                  struct SchwannPending **pending);

// Waits for a submitted run, and gives its `outputs` as `schwann_run` does. It frees `pending`,
// even if it fails.
enum SchwannStatus schwann_wait(struct SchwannPending *pending, struct SchwannTensor *outputs, size_t output_count);

// Gives up a submitted run and frees `pending`, or does nothing with null.
void schwann_cancel(struct SchwannPending *pending);

// Frees the memory that schwann gave an output, and clears its `data` and `bytes`.
void schwann_free(struct SchwannTensor *output);

// The message of this thread's last failure, which names the cause and the remedy. It is valid
// until the next one.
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
