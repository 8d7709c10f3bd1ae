// Kernel instances, and the text of the modules that hold them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sardonyx::cuda {

struct EmbeddedFile {
  std::string_view path;  // as #include spells it
  std::string_view text;
};
std::span<const EmbeddedFile> embedded_files();
constexpr std::string_view kGpuPrelude = "targets/cuda/kernels/prelude.cuh";

uint64_t hash_of(std::string_view text);  // the same in every process and build
std::string hexadecimal(uint64_t number);

// What to compile for one kernel.
struct Instance {
  std::string_view file;                        // in kernels/
  std::string type;                             // a specialization of one of that file's templates
  std::vector<const std::string*> definitions;  // of the generated programs that it names
  size_t words = 0;                             // the size of the type, which is the kernel's parameter
};

// What tells this instance from any other that the same files give.
std::string identity_of(const Instance& instance);
// The name of the function that a module defines for it.
std::string symbol_of(const Instance& instance);

// The files that kernels include: those embedded, or those of the same name in $SARDONYX_CUDA_KERNELS.
class Sources {
 public:
  Sources();

  uint64_t fingerprint() const { return fingerprint_; }
  // A translation unit that includes nothing.
  std::string module(std::string_view prelude, std::span<const Instance> instances) const;

 private:
  void include(std::string_view path, std::vector<bool>& included, std::string& unit) const;

  std::vector<std::string> texts_;  // in the order of embedded_files()
  uint64_t fingerprint_ = 0;
};

}  // namespace sardonyx::cuda
