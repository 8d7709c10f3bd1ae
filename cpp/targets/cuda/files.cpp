#include "targets/cuda/files.h"

#include <fcntl.h>
#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "core/error.h"

namespace sardonyx::cuda {
namespace {

// False, with errno set, if it fails.
bool write_new_file(const std::string& path, std::string_view contents) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file < 0) return false;
  while (!contents.empty()) {
    const ssize_t count = write(file, contents.data(), contents.size());
    if (count < 0) break;
    contents.remove_prefix(count);
  }
  return close(file) == 0 && contents.empty();
}

}  // namespace

std::optional<std::string> read_file(const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "rbe");
  if (!file) return std::nullopt;
  struct stat status {};
  fstat(fileno(file), &status);
  std::string contents(status.st_size, '\0');
  contents.resize(std::fread(contents.data(), 1, contents.size(), file));
  std::fclose(file);
  return contents;
}

void write_file(const std::string& path, std::string_view contents, const std::string& twin) {
  std::random_device random;
  const std::string draft = cat(path, ".", random(), "-", random());
  const bool made = link(twin.c_str(), draft.c_str()) == 0 || write_new_file(draft, contents);
  if (made && std::rename(draft.c_str(), path.c_str()) == 0) return;
  const int cause = errno;
  std::remove(draft.c_str());
  fail(ErrorKind::Target, "cannot write '", path, "': ", std::strerror(cause));
}

TemporaryFolder::TemporaryFolder() {
  const char* parent = std::getenv("TMPDIR");
  path_ = cat(parent && *parent ? parent : "/tmp", "/sardonyx-XXXXXX");
  if (!mkdtemp(path_.data())) fail(ErrorKind::Target, "cannot make ", path_, ": ", std::strerror(errno));
}

TemporaryFolder::~TemporaryFolder() {
  const auto remove = [](const char* path, const struct stat*, int, FTW*) { return std::remove(path); };
  nftw(path_.c_str(), remove, 1, FTW_DEPTH | FTW_PHYS);
}

}  // namespace sardonyx::cuda
