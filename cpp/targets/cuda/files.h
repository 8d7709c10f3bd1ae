// Whole files and temporary folders.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sardonyx::cuda {

std::optional<std::string> read_file(const std::string& path);
bool write_file(const std::string& path, std::string_view contents);  // readable by its owner alone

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
