// Operators of the domain `test` that use all that the interface offers.

#define _GNU_SOURCE
#include <sched.h>
#include <schwann.h>
#include <unistd.h>

static const char *like_input(const SchwannCall *call) {
    call->outputs[0] = call->inputs[0];
    return NULL;
}

// `Repeat` gives its vector `times` times over, and the sum of its attributes. Its shape function is naive.
static const char *repeat_shape(const SchwannCall *call) {
    const int64_t *times = schwann_attribute(call, "times", SCHWANN_INT64);
    if (!times) return "it needs `times`";
    call->outputs[0] = call->inputs[0];
    call->outputs[0].shape[0] *= *times;
    call->outputs[1].dtype = SCHWANN_FLOAT64;
    return NULL;
}

static const char *repeat(const SchwannCall *call) {
    const SchwannTensor *x = &call->inputs[0];
    for (size_t at = 0; at < call->outputs[0].bytes; at += x->bytes)
        memcpy((char *)call->outputs[0].data + at, x->data, x->bytes);
    double sum = 0;
    for (const SchwannTensor *own = call->attributes; own < call->attributes + call->attribute_count; own++) {
        for (size_t at = 0; at < schwann_count(own); at++) {
            if (own->dtype == SCHWANN_FLOAT32) sum += ((float *)own->data)[at];
            if (own->dtype == SCHWANN_INT64) sum += ((int64_t *)own->data)[at];
            if (own->dtype == SCHWANN_UINT8) sum += ((uint8_t *)own->data)[at];
        }
    }
    *(double *)call->outputs[1].data = sum;
    return NULL;
}

// `Whereabouts` gives, for each element, the thread that computed it and the one core that it is kept to, or -1.
static const char *whereabouts_shape(const SchwannCall *call) {
    for (size_t place = 0; place < 2; place++) {
        call->outputs[place] = call->inputs[0];
        call->outputs[place].dtype = SCHWANN_INT64;
    }
    return NULL;
}

static void locate(void *context, size_t begin, size_t end) {
    const SchwannCall *call = context;
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    int64_t lowest = 0;
    while (!CPU_ISSET(lowest, &cores)) lowest++;
    for (size_t at = begin; at < end; at++) {
        ((int64_t *)call->outputs[0].data)[at] = gettid();
        ((int64_t *)call->outputs[1].data)[at] = CPU_COUNT(&cores) == 1 ? lowest : -1;
    }
    usleep(2000);
}

static const char *whereabouts(const SchwannCall *call) {
    size_t count = schwann_count(&call->inputs[0]);
    call->parallel_for(call, count, count / 50, locate, (void *)call);
    return NULL;
}

static const char *refuse(const SchwannCall *call) {
    return call->context;
}

static const char *forget(const SchwannCall *call) {
    (void)call;
    return NULL;
}

// Says one thing while compiling, and another in a run.
static const char *fickle_shape(const SchwannCall *call) {
    like_input(call);
    if (call->outputs[0].shape[0] >= 0) call->outputs[0].shape[0]++;
    return NULL;
}

const SchwannOperator *schwann_operators_v1(void) {
    static const SchwannOperator operators[] = {
        {"test", "Repeat", repeat_shape, repeat, NULL},
        {"test", "Whereabouts", whereabouts_shape, whereabouts, NULL},
        {"test", "Refuse", like_input, refuse, "it never works"},
        {"test", "Shapeless", forget, forget, NULL},
        {"test", "Fickle", fickle_shape, forget, NULL},
        {0},
    };
    return operators;
}
