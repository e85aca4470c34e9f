#include "files.h"

#include <atomic>
#include <fstream>
#include <sstream>
#include <unistd.h>

namespace emulator {

namespace fs = std::filesystem;

std::string read_file(const fs::path& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) {
        throw std::runtime_error("cannot read " + path.string());
    }
    std::ostringstream contents;
    contents << file.rdbuf();
    return contents.str();
}

fs::path temporary_beside(const fs::path& path) {
    static std::atomic<unsigned> count;
    return path.string() + "." + std::to_string(getpid()) + "-" + std::to_string(count++);
}

void write_atomically(const fs::path& path, const std::string& contents) {
    fs::create_directories(path.parent_path());
    fs::path temporary = temporary_beside(path);
    if (!(std::ofstream(temporary, std::ios::binary) << contents << std::flush)) {
        throw std::runtime_error("cannot write " + temporary.string());
    }
    fs::rename(temporary, path);
}

std::string digest(const std::string& contents) {
    char digits[17];
    snprintf(digits, sizeof digits, "%016zx", std::hash<std::string>()(contents));
    return digits;
}

} // namespace emulator
