// Reads two drawn digits with the classifier in examples/digits, each on a thread of its own.
//
//     cc digits.c $(pkg-config --cflags --libs schwann) -pthread -o digits
//     ./digits ../digits/model.onnx

#include <pthread.h>
#include <schwann.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 8, CLASSES = 10, DRAWINGS = 2 };

static const char *const drawings[DRAWINGS] = {
    "..+##+.."
    "..####.."
    ".+#..#+."
    ".+#..#+."
    ".+#..#+."
    ".+#..#+."
    "..####.."
    "..+##+..",

    "..#####."
    "..+++##."
    ".....#+."
    "..+####."
    "..###+.."
    "...+#..."
    "...#+..."
    "..+#....",
};

typedef struct {
    const SchwannModel *model;
    const char *drawing;
    float probabilities[CLASSES];
} Reading;

static void check(SchwannStatus status) {
    if (status == SCHWANN_STATUS_OK) return;
    fprintf(stderr, "error: %s\n", schwann_last_error());
    exit(1);
}

static void describe(const char *role, const SchwannTensor *tensors, size_t count) {
    for (const SchwannTensor *tensor = tensors; tensor < tensors + count; tensor++) {
        printf("%s %s:", role, tensor->name);
        for (size_t axis = 0; axis < tensor->rank; axis++) printf(" %lld", (long long)tensor->shape[axis]);
        printf("\n");
    }
}

// schwann reads and writes these arrays where they are.
static void *read_digit(void *argument) {
    Reading *reading = argument;
    float pixels[SIDE * SIDE];
    for (int place = 0; place < SIDE * SIDE; place++) {
        char mark = reading->drawing[place];
        pixels[place] = mark == '#' ? 1.0f : mark == '+' ? 0.5f : 0.0f;
    }
    SchwannTensor input = {
        .name = "image",
        .dtype = SCHWANN_FLOAT32,
        .rank = 4,
        .shape = {1, 1, SIDE, SIDE},
        .data = pixels,
        .bytes = sizeof pixels,
    };
    SchwannTensor output = {
        .name = "probabilities",
        .data = reading->probabilities,
        .bytes = sizeof reading->probabilities,
    };
    check(schwann_run(reading->model, &input, 1, &output, 1));
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s MODEL\n", argv[0]);
        return 2;
    }
    SchwannModel *model;
    SchwannOption options[] = {{"threads", "2"}, {"check_nan", "true"}};
    check(schwann_load(argv[1], options, 2, &model));

    size_t count;
    printf("schwann %s\n", schwann_version());
    const SchwannTensor *tensors = schwann_inputs(model, &count);
    describe("input", tensors, count);
    tensors = schwann_outputs(model, &count);
    describe("output", tensors, count);

    Reading readings[DRAWINGS];
    pthread_t threads[DRAWINGS];
    for (int place = 0; place < DRAWINGS; place++) {
        readings[place] = (Reading){.model = model, .drawing = drawings[place]};
        if (pthread_create(&threads[place], NULL, read_digit, &readings[place]) != 0) return 1;
    }
    for (int place = 0; place < DRAWINGS; place++) {
        pthread_join(threads[place], NULL);
        const float *probabilities = readings[place].probabilities;
        int best = 0;
        for (int digit = 1; digit < CLASSES; digit++) best = probabilities[digit] > probabilities[best] ? digit : best;
        printf("drawing %d is a %d (%.4f)\n", place, best, probabilities[best]);
    }
    schwann_unload(model);
    return 0;
}
