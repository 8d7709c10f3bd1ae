// What the bindings need of the layer over NVIDIA's libraries.
#pragma once

#include <string>

namespace sardonyx::cuda {

// Gives the path of "nvrtc", "cublasLt" or "cudnn", or nothing to leave it to the system's loader.
using LibraryFinder = std::string (*)(const char* name);
inline LibraryFinder library_finder = nullptr;

struct Compilation {
  std::string image;  // a cubin, or PTX for an architecture that is newer than NVRTC
  std::string log;    // with ptxas's report on each kernel
};
// Needs no driver. The architecture is a compute capability times ten.
Compilation compile_with_nvrtc(const std::string& source, int architecture);
// Everything but the source that decides what it gives.
std::string describe_nvrtc(int architecture);

}  // namespace sardonyx::cuda
