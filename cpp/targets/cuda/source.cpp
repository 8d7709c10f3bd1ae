#include "targets/cuda/source.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#include "core/error.h"
#include "targets/cuda/files.h"

namespace sardonyx::cuda {

// FNV-1a.
uint64_t hash_of(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  return hash;
}

std::string hexadecimal(uint64_t number) {
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016" PRIx64, number);
  return digits;
}

std::string identity_of(const Instance& instance) {
  std::string identity = cat(instance.type, " of ", instance.words, " words\n");
  for (const std::string* definition : instance.definitions) identity += *definition;
  return identity;
}

std::string symbol_of(const Instance& instance) {
  return cat(instance.type.substr(0, instance.type.find('<')), "_",
             hexadecimal(hash_of(identity_of(instance))));
}

Sources::Sources() {
  const char* folder = std::getenv("SARDONYX_CUDA_KERNELS");
  std::string hashes;
  for (const auto& [path, text] : embedded_files()) {
    const auto edited = folder ? read_file(cat(folder, path.substr(path.rfind('/')))) : std::nullopt;
    texts_.push_back(edited.value_or(std::string(text)));
    hashes += hexadecimal(hash_of(texts_.back()));
  }
  fingerprint_ = hash_of(hashes);
}

void Sources::include(std::string_view path, std::vector<bool>& included, std::string& unit) const {
  constexpr std::string_view kInclude = "#include \"";
  const auto files = embedded_files();
  size_t index = 0;
  while (index < files.size() && files[index].path != path) ++index;
  ensure(index < files.size(), "a kernel includes ", path, ", which is not embedded");
  if (included[index]) return;
  included[index] = true;

  std::string_view rest = texts_[index];
  unit += cat("#line 1 \"", path, "\"\n");
  for (int number = 1; !rest.empty(); ++number) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    if (line.starts_with(kInclude)) {
      line.remove_prefix(kInclude.size());
      include(line.substr(0, line.find('"')), included, unit);
      unit += cat("#line ", number + 1, " \"", path, "\"");
    } else if (line != "#pragma once") {
      unit += line;
    }
    unit += '\n';
  }
}

std::string Sources::module(std::string_view prelude, std::span<const Instance> instances) const {
  std::string unit;
  std::vector<bool> included(texts_.size());
  include(prelude, included, unit);
  for (const Instance& instance : instances)
    include(cat("targets/cuda/kernels/", instance.file), included, unit);

  unit += "#line 1 \"generated\"\nnamespace sardonyx::cuda::kernels {\n";
  std::vector<const std::string*> defined;
  for (const Instance& instance : instances) {
    for (const std::string* definition : instance.definitions) {
      if (std::find(defined.begin(), defined.end(), definition) != defined.end()) continue;
      defined.push_back(definition);
      unit += *definition;
    }
    unit += cat("SARDONYX_KERNEL(", symbol_of(instance), ", ", instance.words, ", ", instance.type, ")\n");
  }
  return unit + "}\n";
}

}  // namespace sardonyx::cuda
