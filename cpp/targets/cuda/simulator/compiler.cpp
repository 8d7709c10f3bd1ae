#include "targets/cuda/simulator/compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>

#include "core/error.h"
#include "targets/cuda/files.h"
#include "targets/cuda/source.h"

extern char** environ;

namespace sardonyx::cuda {
namespace {

// Tests are small, so compiling costs more than running: nothing is optimized, and only libm is linked.
std::vector<const char*> host_options_for(const std::string& compiler) {
  char resolved[PATH_MAX] = {};
  const bool is_clang = realpath(compiler.c_str(), resolved) && std::strstr(resolved, "clang");
  // Unless it is strict, GCC does not check an array that ends its struct.
  const char* bounds = is_clang ? "-fsanitize=array-bounds" : "-fsanitize=bounds-strict";
  // clang-format off
  return {"-std=c++20", "-O0", "-pipe", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions",
          "-fno-asynchronous-unwind-tables", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", bounds,
          "-fno-sanitize-recover=all", "-nostdlib", "-lm"};
  // clang-format on
}

std::optional<std::string> find_program(const std::string& name) {
  if (name.find('/') != std::string::npos)
    return access(name.c_str(), X_OK) == 0 ? std::optional(name) : std::nullopt;
  const char* path = std::getenv("PATH");
  for (std::string_view rest = path ? path : ""; !rest.empty();) {
    const std::string_view folder = rest.substr(0, rest.find(':'));
    rest.remove_prefix(std::min(rest.size(), folder.size() + 1));
    if (auto found = find_program(cat(folder, "/", name))) return found;
  }
  return std::nullopt;
}

bool run_program(std::vector<const char*> arguments, const std::string& log) {
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT,
                                   S_IRUSR | S_IWUSR);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, arguments[0], &actions, nullptr, const_cast<char**>(arguments.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error) fail(ErrorKind::Target, "cannot run ", arguments[0], ": ", std::strerror(error));
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

}  // namespace

std::string find_host_compiler() {
  if (const char* chosen = std::getenv("SARDONYX_SIM_CXX")) {
    if (const auto found = find_program(chosen)) return *found;
    fail(ErrorKind::Target, "SARDONYX_SIM_CXX must name a C++20 compiler, but '", chosen, "' was not found");
  }
  for (const char* name : {"g++", "c++", "clang++"}) {
    if (const auto found = find_program(name)) return *found;
  }
  fail(ErrorKind::Target,
       "the simulator needs a C++20 compiler: install g++, or name one in SARDONYX_SIM_CXX");
}

std::string describe_host_toolchain(const std::string& compiler) {
  struct stat status {};
  stat(compiler.c_str(), &status);
  utsname host{};
  uname(&host);
  std::string text = cat(host.machine, " ", compiler, " of ", status.st_mtime);
  for (const char* option : host_options_for(compiler)) text += cat(" ", option);
  return text;
}

std::string compile_shared_object(const std::string& compiler, const std::string& source) {
  const TemporaryFolder folder;
  const std::string input = folder.file("kernels.cpp"), output = folder.file("kernels.so"),
                    log = folder.file("log");
  std::vector<const char*> command = {compiler.c_str(), input.c_str(), "-o", output.c_str()};
  for (const char* option : host_options_for(compiler)) command.push_back(option);
  write_file(input, source);
  if (run_program(command, log)) {
    if (auto image = read_file(output)) return *image;
  }
  fail(ErrorKind::Target, compiler, " could not compile the simulator's kernels:\n",
       read_file(log).value_or(""));
}

void* load_shared_object(const std::string& image) {
  const TemporaryFolder folder;
  // The loader knows a library by its path, and a temporary folder's name may come up again.
  const std::string path = folder.file(hexadecimal(hash_of(image)) + ".so");
  write_file(path, image);
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!module) fail(ErrorKind::Target, "cannot load the simulator's kernels: ", dlerror());
  return module;
}

}  // namespace sardonyx::cuda
