// The Snake activation, x + sin²(alpha x) / alpha, as the ONNX operator `Snake` of the domain `com.example`.

#include <schwann.h>

#include <cmath>

namespace {

struct Job {
    const float *x;
    float *y;
    float alpha;
};

const char *shape(const SchwannCall *call) {
    if (call->input_count != 1 || call->output_count != 1) return "it takes one input and gives one output";
    if (call->inputs[0].dtype != SCHWANN_FLOAT32) return "its input must be float32";
    call->outputs[0] = call->inputs[0];
    return nullptr;
}

void work(void *context, size_t begin, size_t end) {
    const Job &job = *static_cast<Job *>(context);
    for (size_t place = begin; place < end; place++) {
        float sine = std::sin(job.alpha * job.x[place]);
        job.y[place] = job.x[place] + sine * sine / job.alpha;
    }
}

const char *compute(const SchwannCall *call) {
    auto alpha = static_cast<const float *>(schwann_attribute(call, "alpha", SCHWANN_FLOAT32));
    Job job{static_cast<const float *>(call->inputs[0].data), static_cast<float *>(call->outputs[0].data),
            alpha ? *alpha : 1.0f};
    if (job.alpha == 0.0f) return "alpha must not be zero";
    call->parallel_for(call, schwann_count(&call->inputs[0]), 4096, work, &job);
    return nullptr;
}

}  // namespace

const SchwannOperator *schwann_operators_v1() {
    static const SchwannOperator operators[] = {{"com.example", "Snake", shape, compute, nullptr}, {}};
    return operators;
}
