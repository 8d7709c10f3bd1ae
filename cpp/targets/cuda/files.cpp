#include "targets/cuda/files.h"

#include <fcntl.h>
#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "core/error.h"

namespace sardonyx::cuda {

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

bool write_file(const std::string& path, std::string_view contents) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file < 0) return false;
  const bool whole = write(file, contents.data(), contents.size()) == static_cast<ssize_t>(contents.size());
  return close(file) == 0 && whole;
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
