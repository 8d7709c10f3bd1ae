#include "targets/cuda/nvidia/shared_library.h"

#include <dlfcn.h>

#include "targets/cuda/nvidia/nvidia.h"

namespace sardonyx::cuda {

SharedLibrary::SharedLibrary(const char* name, int major, std::string remedy)
    : file_(cat("lib", name, ".so.", major)), remedy_(std::move(remedy)) {
  // The driver belongs to the system. A library of another major version than our headers is passed over.
  const std::string found = library_finder && std::string_view(name) != "cuda" ? library_finder(name) : "";
  handle_ = dlopen((found.find(file_) != std::string::npos ? found : file_).c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (!handle_) fail(ErrorKind::Target, "cannot load ", file_, ": ", remedy_);
}

void* SharedLibrary::find(const char* function) const {
  void* address = dlsym(handle_, function);
  if (!address) fail(ErrorKind::Target, file_, " is too old to have ", function, ": ", remedy_);
  return address;
}

}  // namespace sardonyx::cuda
