#include "targets/cuda/disk_cache.h"

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <ctime>
#include <mutex>

#include "core/error.h"
#include "targets/cuda/files.h"
#include "targets/cuda/source.h"

namespace sardonyx::cuda {
namespace {

// An entry is this line, the checksum of the rest, each key between NULs, one more NUL, and the image.
constexpr std::string_view kHeader = "sardonyx kernels 1\n";
constexpr std::string_view kEndOfKeys("\0\0", 2);
// Each new version of Sardonyx or of the compiler leaves the old entries unused.
constexpr time_t kUnusedSeconds = time_t{30} * 24 * 3600;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string cache_root() {
  if (const auto chosen = environment("SARDONYX_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const auto caches = environment("XDG_CACHE_HOME"); !caches.empty()) return caches + "/sardonyx";
  const std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/sardonyx";
}

// Entries are code that will be run, so nobody else may be able to plant one.
bool make_private_folder(const std::string& path) {
  for (size_t slash = 0; slash != std::string::npos;) {
    slash = path.find('/', slash + 1);
    mkdir(path.substr(0, slash).c_str(), S_IRWXU);
  }
  struct stat status {};
  return lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

void remove_unused_entries(const std::string& folder) {
  DIR* listing = opendir(folder.c_str());
  if (!listing) return;
  const time_t oldest = std::time(nullptr) - kUnusedSeconds;
  while (const dirent* entry = readdir(listing)) {
    struct stat status {};
    if (std::string_view(entry->d_name).find(".kernel") != std::string_view::npos &&
        fstatat(dirfd(listing), entry->d_name, &status, 0) == 0 && status.st_atime < oldest) {
      unlinkat(dirfd(listing), entry->d_name, 0);
    }
  }
  closedir(listing);
}

}  // namespace

DiskCache::DiskCache() {
  const std::string root = cache_root();
  if (!root.empty() && make_private_folder(root + "/kernels")) folder_ = root + "/kernels";
}

std::string DiskCache::path_of(const std::string& key) const {
  return cat(folder_, "/", hexadecimal(hash_of(key)), ".kernel");
}

std::optional<std::string> DiskCache::find(const std::string& key) const {
  const auto entry = folder_.empty() ? std::nullopt : read_file(path_of(key));
  const size_t start = entry ? entry->find('\0') : std::string::npos;
  if (!entry || start == std::string::npos) return std::nullopt;
  const std::string_view body = std::string_view(*entry).substr(start);
  if (entry->compare(0, start, cat(kHeader, hexadecimal(hash_of(body)))) != 0) return std::nullopt;
  const size_t end = body.find(kEndOfKeys);
  if (body.find('\0' + key + '\0') >= end) return std::nullopt;
  return std::string(body.substr(end + kEndOfKeys.size()));
}

void DiskCache::store(std::span<const std::string> keys, const std::string& image) const {
  if (folder_.empty()) return;
  static std::once_flag swept;
  std::call_once(swept, remove_unused_entries, folder_);

  std::string body;
  for (const std::string& key : keys) body += '\0' + key;
  body.append(kEndOfKeys).append(image);
  const std::string entry = cat(kHeader, hexadecimal(hash_of(body)), body);
  std::string written;
  for (const std::string& key : keys) {
    try {
      write_file(path_of(key), entry, written);
      written = path_of(key);
    } catch (const Error&) {
      continue;  // The next process compiles it again.
    }
  }
}

}  // namespace sardonyx::cuda
