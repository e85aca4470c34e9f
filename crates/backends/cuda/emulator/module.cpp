#include "module.h"

#include "files.h"

#include <cstring>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

namespace emulator {
namespace {

namespace fs = std::filesystem;

const std::vector<std::string> COMPILER = {
    "g++", "-x", "c++", "-std=c++17", "-O0", "-pipe", "-fPIC", "-shared", "-fvisibility=hidden",
    "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-strict-aliasing", "-fwrapv",
    "-Werror=return-type", "-fsanitize=alignment,bounds", "-fno-sanitize-recover=all",
    // A process may have only 65,530 mappings, and these save two for each kernel.
    "-Wl,-z,noseparate-code,-z,norelro",
    // A kernel may have the name of one of the C library's functions.
    "-Wl,-Bsymbolic-functions",
    // These leave nothing but shared memory in the `.bss`.
    "-nostdlib", "-fno-zero-initialized-in-bss"};

// What a shared object exports for each kernel, under the kernel's name after `DESCRIPTOR_PREFIX`.
struct Descriptor {
    void (*entry)(const void*);
    size_t argument_bytes;
    uint8_t* shared_start;
    uint8_t* shared_end;
};

const std::string DESCRIPTOR_PREFIX = "emulated_";

constexpr const char* DESCRIPTOR_TEXT = R"(
extern "C" __attribute__((visibility("hidden"))) unsigned char __bss_start[], _end[];

struct EmulatedDescriptor {
    void (*entry)(const void*);
    __SIZE_TYPE__ argument_bytes;
    unsigned char* shared_start;
    unsigned char* shared_end;
};

template <auto KERNEL, class Argument>
constexpr EmulatedDescriptor emulated_descriptor(void (*)(Argument)) {
    auto entry = [](const void* argument) { KERNEL(*(const Argument*)argument); };
    return {entry, sizeof(Argument), __bss_start, _end};
}
)";

fs::path own_path() {
    Dl_info info;
    dladdr((void*)own_path, &info);
    return info.dli_fname;
}

fs::path cache() { return own_path().parent_path() / "kernels"; }

std::string translation_unit(const std::string& text) {
    static const std::string header = read_file(own_path().parent_path() / "kernel.h");
    std::string unit = header + "#line 1 \"kernel.cu\"\n" + text + DESCRIPTOR_TEXT;
    for (const std::string& name : entry_names(text)) {
        unit += "extern \"C\" __global__ constexpr EmulatedDescriptor " + DESCRIPTOR_PREFIX + name +
                " = emulated_descriptor<" + name + ">(" + name + ");\n";
    }
    return unit;
}

// Tells whether `command` succeeded. Its messages go to `log`.
bool run(std::vector<std::string> command, const fs::path& log) {
    std::vector<char*> arguments;
    for (std::string& argument : command) {
        arguments.push_back(argument.data());
    }
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT,
                                     0644);
    pid_t child;
    int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error) {
        throw std::runtime_error("cannot run " + command[0] + ": " + strerror(error));
    }
    int status = -1;
    TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    return status == 0;
}

// The driver's interface gives an image no length. The linker puts the section headers last.
size_t image_bytes(const void* image) {
    if (std::strncmp((const char*)image, ELFMAG, SELFMAG) != 0) {
        throw std::runtime_error("the image is not an ELF file");
    }
    Elf64_Ehdr header;
    std::memcpy(&header, image, sizeof header);
    if (header.e_machine == EM_CUDA) {
        throw std::runtime_error("the image is for a real GPU");
    }
    return header.e_shoff + header.e_shnum * header.e_shentsize;
}

bool is_in_name(char letter) { return std::isalnum((unsigned char)letter) || letter == '_'; }

} // namespace

std::vector<std::string> entry_names(const std::string& text) {
    std::vector<std::string> names;
    for (size_t at = 0; (at = text.find("\"C\" __global__", at)) != text.npos;) {
        std::string name;
        do {
            at = text.find('(', at + 1);
            if (at == text.npos) {
                return names;
            }
            size_t start = at;
            while (is_in_name(text[start - 1])) {
                start--;
            }
            name = text.substr(start, at - start);
        } while (name.empty() || name == "__launch_bounds__");
        names.push_back(name);
    }
    return names;
}

std::string compile(const std::string& text, const std::vector<std::string>& options) {
    std::vector<std::string> command = COMPILER;
    command.insert(command.end(), options.begin(), options.end());
    std::string unit = translation_unit(text);
    std::string key = unit;
    for (const std::string& argument : command) {
        key += "\n" + argument;
    }
    fs::path object = cache() / (digest(key) + ".so");
    if (!fs::exists(object)) {
        fs::path source = temporary_beside(object);
        fs::path output = temporary_beside(object);
        fs::path log = temporary_beside(object);
        write_atomically(source, unit);
        command.insert(command.end(), {source, "-o", output});
        bool compiled = run(command, log);
        std::string messages = read_file(log);
        fs::remove(source);
        fs::remove(log);
        if (!compiled) {
            throw std::runtime_error(messages);
        }
        fs::rename(output, object);
    }
    return read_file(object);
}

Module::Module(const void* image) {
    // A kernel is linked against nothing, and finds this library's symbols in the global scope.
    [[maybe_unused]] static void* self =
        dlopen(own_path().c_str(), RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
    fs::path path = temporary_beside(cache() / "loading");
    write_atomically(path, std::string((const char*)image, image_bytes(image)));
    handle = dlopen(path.c_str(), RTLD_NOW);
    fs::remove(path);
    if (!handle) {
        throw std::runtime_error(dlerror());
    }
}

Module::~Module() { dlclose(handle); }

Function Module::function(const std::string& name) const {
    auto* found = (const Descriptor*)dlsym(handle, (DESCRIPTOR_PREFIX + name).c_str());
    if (!found) {
        throw std::runtime_error("the module has no kernel `" + name + "`");
    }
    Span shared = {found->shared_start, (size_t)(found->shared_end - found->shared_start)};
    return {name, found->entry, found->argument_bytes, shared};
}

} // namespace emulator
