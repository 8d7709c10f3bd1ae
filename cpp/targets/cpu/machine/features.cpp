#include "targets/cpu/machine/features.h"

#include <cstdlib>

#include "core/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace sardonyx::cpu {
namespace {

Features features_of([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  // In a virtual machine cpuid takes microseconds.
  static const bool has_avx_vnni = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
  }();
  if (isa == Isa::Avx512 ? __builtin_cpu_supports("avx512vnni") : isa == Isa::Avx2 && has_avx_vnni)
    return kByteDots;
#endif
  return 0;
}

}  // namespace

Features chosen_features(Isa isa) {
  const char* setting = std::getenv("SARDONYX_FEATURES");
  if (!setting || !*setting) return features_of(isa);
  const std::string_view wanted = setting;
  if (wanted == "none") return 0;
  const bool can_run = isa == Isa::Baseline || features_of(isa) & kByteDots;
  if (wanted == "vnni" && can_run) return kByteDots;
  fail(ErrorKind::Target, "with ", name_of(isa), " on this machine, SARDONYX_FEATURES must be 'none'",
       can_run ? " or 'vnni'" : "", ", got '", wanted, "'");
}

}  // namespace sardonyx::cpu
