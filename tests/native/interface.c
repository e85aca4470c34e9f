// Holds the C interface to its header. It takes a model of `y = sqrt(x)` and `same = x`, for `x` of [batch, 3].

#include <pthread.h>
#include <schwann.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, schwann_last_error()), exit(1)))
#define WORKS(call) CHECK((call) == SCHWANN_STATUS_OK)
#define FAILS(call, status, words) CHECK((call) == SCHWANN_STATUS_##status && strstr(schwann_last_error(), words))

static SchwannTensor rows(float *values, int64_t count) {
    return (SchwannTensor){"x", SCHWANN_FLOAT32, 2, {count, 3}, values, count * 3 * sizeof(float)};
}

static void *run_often(void *model) {
    for (int round = 1; round <= 50; round++) {
        float x[6] = {0, 0, 0, 0, 0, (float)(round * round)}, y[6];
        SchwannTensor input = rows(x, 2), output = {.name = "y", .data = y, .bytes = sizeof y};
        WORKS(schwann_run(model, &input, 1, &output, 1));
        CHECK(y[5] == (float)round && *schwann_last_error() == 0);
    }
    return NULL;
}

static SchwannModel *from_bytes(const char *path) {
    FILE *file = fopen(path, "rb");
    char *contents = malloc(1 << 16);
    size_t size = fread(contents, 1, 1 << 16, file);
    SchwannModel *model = NULL;
    FAILS(schwann_load_bytes(contents, size / 2, NULL, 0, &model), BAD_MODEL, "again");
    CHECK(model == NULL);
    WORKS(schwann_load_bytes(contents, size, NULL, 0, &model));
    memset(contents, 0, size);
    free(contents);
    fclose(file);
    return model;
}

static void loading(const char *path) {
    SchwannModel *model = NULL;
    FAILS(schwann_load("missing.onnx", NULL, 0, &model), BAD_MODEL, "missing.onnx");
    FAILS(schwann_load(NULL, NULL, 0, &model), BAD_ARGUMENT, "`path` is null");
    FAILS(schwann_load(path, NULL, 1, &model), BAD_ARGUMENT, "`options` is null");
    FAILS(schwann_load(path, NULL, 0, NULL), BAD_ARGUMENT, "`model` is null");
    FAILS(schwann_load(path, &(SchwannOption){"treads", "1"}, 1, &model), BAD_ARGUMENT, "`treads`");
    FAILS(schwann_load(path, &(SchwannOption){"threads", "many"}, 1, &model), BAD_ARGUMENT, "`many`");
    FAILS(schwann_load(path, &(SchwannOption){"threads", "0"}, 1, &model), BAD_ARGUMENT, "0 threads");
    FAILS(schwann_load(path, &(SchwannOption){"operators", "no.so"}, 1, &model), BAD_MODEL, "no.so");
    FAILS(schwann_load(path, &(SchwannOption){"max_error", "0.1"}, 1, &model), BAD_ARGUMENT, "needs samples");
    FAILS(schwann_load(path, &(SchwannOption){"pooling", "median"}, 1, &model), BAD_ARGUMENT, "cls, max");
    CHECK(model == NULL);

    model = from_bytes(path);
    WORKS(schwann_save(model, "saved.schwann"));
    FAILS(schwann_save(model, "nowhere/saved.schwann"), NO_RESOURCE, "nowhere");
    schwann_unload(model);
    model = from_bytes("saved.schwann");
    size_t count;
    const SchwannTensor *x = schwann_inputs(model, &count);
    CHECK(count == 1 && !strcmp(x->name, "x") && x->dtype == SCHWANN_FLOAT32);
    CHECK(x->rank == 2 && x->shape[0] == -1 && x->shape[1] == 3);
    CHECK(!strcmp(schwann_outputs(model, &count)[1].name, "same") && count == 2);
    schwann_inputs(NULL, &count);
    CHECK(count == 0);

    pthread_t threads[4];
    for (int place = 0; place < 4; place++) pthread_create(&threads[place], NULL, run_often, model);
    for (int place = 0; place < 4; place++) pthread_join(threads[place], NULL);
    schwann_unload(model);
    schwann_unload(NULL);
}

static void memory(const SchwannModel *model) {
    float x[6] = {1, 4, 9, 16, 25, 36}, y[8] = {[6] = -1};
    SchwannTensor input = rows(x, 2), outputs[] = {{.name = "same"}, {.name = "y", .data = y, .bytes = sizeof y}};
    WORKS(schwann_run(model, &input, 1, outputs, 2));
    CHECK(y[5] == 6 && y[6] == -1 && outputs[1].data == y && outputs[1].bytes == sizeof y && outputs[1].shape[0] == 2);
    CHECK(outputs[0].data != x && outputs[0].bytes == sizeof x && !memcmp(outputs[0].data, x, sizeof x));
    // What schwann gave serves the next run.
    void *given = outputs[0].data;
    input = rows(x + 3, 1);
    WORKS(schwann_run(model, &input, 1, outputs, 1));
    CHECK(outputs[0].data == given && *(float *)given == 16 && outputs[0].shape[0] == 1);
    schwann_free(&outputs[0]);
    schwann_free(&outputs[0]);
    input = rows(NULL, 0);
    WORKS(schwann_run(model, &input, 1, outputs, 1));
    CHECK(outputs[0].data == NULL && outputs[0].shape[0] == 0);
}

static void faults(const SchwannModel *model) {
    float x[12] = {0}, y[3];
    SchwannTensor good = rows(x, 2), input = good, output = {.name = "y"};
    FAILS(schwann_run(NULL, &input, 1, &output, 1), BAD_ARGUMENT, "`model` is null");
    FAILS(schwann_run(model, NULL, 0, &output, 1), BAD_INPUT, "`x` is missing");
    FAILS(schwann_run(model, &input, 1, &(SchwannTensor){.name = "z"}, 1), BAD_INPUT, "no output `z`");
    FAILS(schwann_run(model, &input, 1, &(SchwannTensor){.name = "y", .data = y, .bytes = 12}, 1), BAD_INPUT, "needs 24");
    FAILS(schwann_run(model, &input, 1, &(SchwannTensor){.name = "y", .data = x + 5, .bytes = 24}, 1), BAD_INPUT, "overlaps");
#define REFUSES(change, status, words) (input = good, input.change, FAILS(schwann_run(model, &input, 1, &output, 1), status, words))
    REFUSES(name = NULL, BAD_ARGUMENT, "name of an input");
    REFUSES(name = "w", BAD_INPUT, "no input `w`");
    REFUSES(dtype = 99, BAD_INPUT, "no valid dtype");
    REFUSES(dtype = SCHWANN_INT32, BAD_INPUT, "int32, but the model needs float32");
    REFUSES(rank = 99, BAD_INPUT, "more than 32 axes");
    REFUSES(shape[0] = -1, BAD_INPUT, "impossible shape");
    REFUSES(shape[0] = INT64_MAX, BAD_INPUT, "impossible shape");
    REFUSES(bytes = 20, BAD_INPUT, "needs 24 bytes");
    REFUSES(data = NULL, BAD_INPUT, "needs 24 bytes");
    input = rows(x, 4);
    FAILS(schwann_run(model, &input, 1, &output, 1), BAD_INPUT, "allows 0..3");
    x[1] = -1;
    FAILS(schwann_run(model, &good, 1, &output, 1), NAN, "`root`");
    CHECK(output.data == NULL && output.rank == 0);
}

// It outlives both its inputs and its model.
static void submitting(SchwannModel *model) {
    float x[3] = {1, 4, 9}, y[3];
    SchwannTensor input = rows(x, 1), output = {.name = "y", .data = y, .bytes = sizeof y};
    SchwannPending *kept, *dropped;
    WORKS(schwann_submit(model, &input, 1, &dropped));
    WORKS(schwann_submit(model, &input, 1, &kept));
    x[2] = 0;
    schwann_cancel(dropped);
    schwann_unload(model);
    WORKS(schwann_wait(kept, &output, 1));
    CHECK(y[2] == 3);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    loading(argv[1]);
    SchwannModel *model;
    WORKS(schwann_load(argv[1], (SchwannOption[]){{"check_nan", "true"}, {"dim", "batch=0..3"}, {"cores", "0"}}, 3, &model));
    memory(model);
    faults(model);
    submitting(model);

    WORKS(schwann_load(argv[1], &(SchwannOption){"timeout", "1e-9"}, 1, &model));
    SchwannTensor input = rows((float[3]){0}, 1);
    FAILS(schwann_run(model, &input, 1, NULL, 0), TIMEOUT, "given up");
    schwann_unload(model);
    return 0;
}
