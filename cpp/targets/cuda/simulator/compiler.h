// Compiles kernel source with the host's C++ compiler, and loads the result.
#pragma once

#include <string>

namespace sardonyx::cuda {

// $SARDONYX_SIM_CXX, else the first of g++, c++ and clang++ on the PATH. TargetError if there is none.
std::string find_host_compiler();
std::string describe_host_toolchain(const std::string& compiler);
std::string compile_shared_object(const std::string& compiler, const std::string& source);
void* load_shared_object(const std::string& image);

}  // namespace sardonyx::cuda
