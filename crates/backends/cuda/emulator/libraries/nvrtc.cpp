// NVRTC. Its "cubin" is a shared object for the host. It takes no lock, so that several threads
// can compile at once.

#include "../files.h"
#include "../module.h"

#include <cstring>
#include <nvrtc.h>

using namespace emulator;

struct _nvrtcProgram {
    std::string text;
    std::string log;
    std::string cubin;
};

namespace {

constexpr int NEWEST_ARCHITECTURE = 121;

// Keeps the text for `scripts/check-cuda-kernels`, under the name of its first kernel.
void save(const std::string& text) {
    const char* folder = getenv("CUDA_EMULATOR_SOURCES");
    std::vector<std::string> names = entry_names(text);
    if (folder && !names.empty()) {
        write_atomically(std::filesystem::path(folder) / names[0] / (digest(text) + ".cu"), text);
    }
}

} // namespace

const char* nvrtcGetErrorString(nvrtcResult result) {
    switch (result) {
    case NVRTC_ERROR_COMPILATION:
        return "NVRTC_ERROR_COMPILATION";
    case NVRTC_ERROR_INVALID_INPUT:
        return "NVRTC_ERROR_INVALID_INPUT";
    case NVRTC_ERROR_INVALID_OPTION:
        return "NVRTC_ERROR_INVALID_OPTION";
    default:
        return "NVRTC_ERROR unknown";
    }
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* text, const char*, int headers,
                               const char* const*, const char* const*) {
    if (headers != 0) {
        return NVRTC_ERROR_INVALID_INPUT;
    }
    *program = new _nvrtcProgram{text, "", ""};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
    delete *program;
    *program = nullptr;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
    std::vector<std::string> host_options;
    for (int index = 0; index < count; index++) {
        std::string option = options[index];
        int architecture;
        if (sscanf(option.c_str(), "--gpu-architecture=sm_%d", &architecture) == 1) {
            if (architecture > NEWEST_ARCHITECTURE) {
                program->log = "invalid value for --gpu-architecture";
                return NVRTC_ERROR_INVALID_OPTION;
            }
            host_options.push_back("-D__CUDA_ARCH__=" + std::to_string(10 * architecture));
        } else if (option != "--std=c++17" && option != "--ptxas-options=-v" &&
                   option != "--device-as-default-execution-space" &&
                   option != "--modify-stack-limit=false") {
            program->log = "the option " + option + " is not emulated";
            return NVRTC_ERROR_INVALID_OPTION;
        }
    }
    try {
        program->cubin = compile(program->text, host_options);
        save(program->text);
        return NVRTC_SUCCESS;
    } catch (const std::runtime_error& error) {
        program->log = error.what();
        return NVRTC_ERROR_COMPILATION;
    }
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* bytes) {
    *bytes = program->log.size() + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
    std::strcpy(log, program->log.c_str());
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
    *bytes = program->cubin.size();
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
    program->cubin.copy(cubin, program->cubin.size());
    return NVRTC_SUCCESS;
}
