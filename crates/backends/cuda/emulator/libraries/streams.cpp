// The driver's functions for streams, events and graphs.

#include "streams.h"

#include "card.h"

#include <chrono>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

using namespace emulator;

namespace {

using Clock = std::chrono::steady_clock;

// The driver too blocks a caller that is far ahead of the card.
constexpr size_t MAX_QUEUED = 1024;

struct Graph {
    std::vector<Work> nodes;
    bool invalidated = false;
};

struct GraphInstance {
    std::vector<Work> nodes;
};

struct Stream {
    std::deque<Work> queue;
    std::optional<Graph> capture;
    std::string fault;

    void run_next() {
        Work work = std::move(queue.front());
        queue.pop_front();
        try {
            work();
        } catch (const std::runtime_error& error) {
            if (fault.empty()) {
                fault = error.what();
            }
        }
    }

    void run_all() {
        while (!queue.empty()) {
            run_next();
        }
    }

    void report_fault() {
        if (!fault.empty()) {
            throw Refusal{CUDA_ERROR_LAUNCH_FAILED, std::exchange(fault, "")};
        }
    }

    void forbid_capture(CUresult status) {
        if (capture) {
            capture->invalidated = true;
            throw Refusal{status, "this is not allowed while the stream is captured"};
        }
    }
};

// One recording of an event.
struct Record {
    std::shared_ptr<Stream> stream;
    bool captured;
    std::optional<Clock::time_point> reached;

    void reach() {
        while (!reached) {
            stream->run_next();
        }
    }
};

struct Event {
    bool timing;
    std::shared_ptr<Record> record;
};

using Streams = Handles<Stream, CUDA_ERROR_INVALID_HANDLE>;
using Events = Handles<Event, CUDA_ERROR_INVALID_HANDLE>;
using Graphs = Handles<Graph, CUDA_ERROR_INVALID_VALUE>;
using GraphInstances = Handles<GraphInstance, CUDA_ERROR_INVALID_VALUE>;

bool is_default(CUstream handle) {
    return !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

const std::shared_ptr<Stream>& stream_of(CUstream handle) {
    static CUstream default_stream;
    if (!default_stream) {
        Streams::create(&default_stream);
    }
    return Streams::get(is_default(handle) ? default_stream : handle);
}

void wait_for_event(CUevent event) {
    if (auto record = Events::get(event)->record) {
        require(!record->captured, CUDA_ERROR_CAPTURED_EVENT, "the event is in a capture");
        record->reach();
        record->stream->report_fault();
    }
}

Clock::time_point time_of(CUevent handle) {
    const Event& event = *Events::get(handle);
    require(event.timing && event.record && !event.record->captured, CUDA_ERROR_INVALID_HANDLE,
            "an event has no timing, or was not recorded outside a capture");
    require(event.record->reached.has_value(), CUDA_ERROR_NOT_READY, "an event was not waited for");
    return *event.record->reached;
}

} // namespace

void emulator::enqueue(CUstream handle, Work work) {
    Stream& stream = *stream_of(handle);
    if (stream.capture) {
        require(!stream.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
                "an earlier call has invalidated the capture");
        stream.capture->nodes.push_back(std::move(work));
        return;
    }
    stream.queue.push_back(std::move(work));
    if (stream.queue.size() > MAX_QUEUED) {
        stream.run_next();
    }
}

bool emulator::is_capturing(CUstream stream) { return stream_of(stream)->capture.has_value(); }

void emulator::synchronize(CUstream handle) {
    Stream& stream = *stream_of(handle);
    stream.forbid_capture(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    stream.run_all();
    stream.report_fault();
}

void emulator::run_all_streams() {
    for (auto& [handle, stream] : Streams::all()) {
        stream->run_all();
    }
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    return call_in_context(__func__, [&] {
        require(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_NOT_SUPPORTED,
                "streams that synchronize with the default stream are not emulated");
        Streams::create(stream);
    });
}

CUresult cuStreamDestroy(CUstream handle) {
    return call_in_context(__func__, [&] {
        std::shared_ptr<Stream> stream = Streams::get(handle);
        Streams::destroy(handle);
        stream->run_all();
        stream->report_fault();
    });
}

CUresult cuStreamSynchronize(CUstream stream) {
    return call_in_context(__func__, [&] { synchronize(stream); });
}

// A caller may poll, so a query has to make progress.
CUresult cuStreamQuery(CUstream stream) {
    return call_in_context(__func__, [&] { synchronize(stream); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    return call_in_context(__func__, [&] {
        require(flags == 0, CUDA_ERROR_NOT_SUPPORTED, "external events are not emulated");
        const std::shared_ptr<Stream>& stream = stream_of(handle);
        std::shared_ptr<Record> record = Events::get(event)->record;
        if (record && record->captured) {
            require(record->stream == stream && stream->capture, CUDA_ERROR_NOT_SUPPORTED,
                    "a capture of several streams is not emulated");
        } else if (record) {
            stream->forbid_capture(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
            enqueue(handle, [record] { record->reach(); });
        }
    });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    return call_in_context(__func__, [&] {
        Events::create(event, Event{!(flags & CU_EVENT_DISABLE_TIMING), nullptr});
    });
}

CUresult cuEventDestroy(CUevent event) {
    return call_in_context(__func__, [&] { Events::destroy(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return call_in_context(__func__, [&] {
        auto record = std::make_shared<Record>(Record{stream_of(stream), is_capturing(stream), {}});
        Events::get(event)->record = record;
        if (!record->captured) {
            enqueue(stream, [record] { record->reached = Clock::now(); });
        }
    });
}

CUresult cuEventSynchronize(CUevent event) {
    return call_in_context(__func__, [&] { wait_for_event(event); });
}

CUresult cuEventQuery(CUevent event) {
    return call_in_context(__func__, [&] { wait_for_event(event); });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return call_in_context(__func__, [&] {
        std::chrono::duration<float, std::milli> elapsed = time_of(end) - time_of(start);
        *milliseconds = elapsed.count();
    });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return call_in_context(__func__, [&] {
        require(mode == CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_NOT_SUPPORTED,
                "only the relaxed mode is emulated");
        require(!is_default(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                "the default stream cannot be captured");
        require(!is_capturing(stream), CUDA_ERROR_ILLEGAL_STATE, "the stream is already captured");
        stream_of(stream)->capture.emplace();
    });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    return call_in_context(__func__, [&] {
        *status =
            is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    return call_in_context(__func__, [&] {
        *graph = nullptr;
        require(is_capturing(stream), CUDA_ERROR_ILLEGAL_STATE, "the stream is not captured");
        Graph captured = *std::exchange(stream_of(stream)->capture, std::nullopt);
        require(!captured.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
                "an earlier call has invalidated the capture");
        Graphs::create(graph, std::move(captured));
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    return call_in_context(__func__, [&] { Graphs::destroy(graph); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph,
                                     unsigned long long flags) {
    return call_in_context(__func__, [&] {
        require(flags == 0, CUDA_ERROR_NOT_SUPPORTED, "no flags are emulated");
        GraphInstances::create(instance, GraphInstance{Graphs::get(graph)->nodes});
    });
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
    return call_in_context(__func__, [&] { GraphInstances::destroy(instance); });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
    return call_in_context(__func__, [&] {
        stream_of(stream)->forbid_capture(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        enqueue(stream, [instance = GraphInstances::get(handle)] {
            for (const Work& node : instance->nodes) {
                node();
            }
        });
    });
}
