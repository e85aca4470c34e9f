// Files that several processes share.

#pragma once

#include <filesystem>
#include <string>

namespace emulator {

std::string read_file(const std::filesystem::path& path);

// A path beside `path` that no other thread or process uses.
std::filesystem::path temporary_beside(const std::filesystem::path& path);

void write_atomically(const std::filesystem::path& path, const std::string& contents);

// Sixteen hexadecimal digits, to name a file by its contents.
std::string digest(const std::string& contents);

} // namespace emulator
