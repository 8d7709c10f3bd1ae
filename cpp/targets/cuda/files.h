// Whole files and temporary folders.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sardonyx::cuda {

std::optional<std::string> read_file(const std::string& path);
// Replaces the file whole or not at all, by one that its owner alone can read. TargetError if it cannot.
// `twin` may name a file with the same contents, whose space it then shares.
void write_file(const std::string& path, std::string_view contents, const std::string& twin = "");

// Private to the user, and removed with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder();  // TargetError if none can be made
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  std::string file(std::string_view name) const { return path_ + "/" + std::string(name); }

 private:
  std::string path_;
};

}  // namespace sardonyx::cuda
