#include "targets/cpu/machine/features.h"

#include <cstdlib>

#include "core/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace sardonyx::cpu {
namespace {

#ifdef __aarch64__
constexpr bool kBaselineHasTwins = false;
constexpr const char* kByteDotsName = "i8mm";
#else
constexpr bool kBaselineHasTwins = true;
constexpr const char* kByteDotsName = "vnni";
#endif

constexpr std::pair<Feature, std::string_view> kFeatureNames[] = {
    {kByteDots, kByteDotsName}, {kSignedByteDots, "dotprod"}, {kBFloat16Dots, "bf16"}};

Features features_of([[maybe_unused]] Isa isa) {
  Features features = 0;
#ifdef __x86_64__
  // In a virtual machine cpuid takes microseconds.
  static const bool has_avx_vnni = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
  }();
  if (isa == Isa::Avx512 ? __builtin_cpu_supports("avx512vnni") : isa == Isa::Avx2 && has_avx_vnni)
    features |= kByteDots;
  if (isa == Isa::Avx512 && __builtin_cpu_supports("avx512bf16")) features |= kBFloat16Dots;
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) features |= kByteDots;
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) features |= kSignedByteDots;
  if (getauxval(AT_HWCAP2) & HWCAP2_BF16) features |= kBFloat16Dots;
#endif
  return features;
}

}  // namespace

std::string names_of(Features features) {
  std::string names;
  for (const auto& [feature, name] : kFeatureNames) {
    if (features & feature) names += cat(names.empty() ? "" : ",", name);
  }
  return names;
}

Features possible_features(Isa isa) {
  return isa == Isa::Baseline && kBaselineHasTwins ? ~0u : features_of(isa);
}

Features chosen_features(Isa isa) {
  const char* setting = std::getenv("SARDONYX_FEATURES");
  if (!setting || !*setting) return features_of(isa);
  if (std::string_view(setting) == "none") return 0;
  const Features possible = possible_features(isa);
  const std::string list = cat(",", setting, ",");
  Features wanted = 0;
  for (const auto& [feature, name] : kFeatureNames) {
    if (list.find(cat(",", name, ",")) != std::string::npos) wanted |= feature & possible;
  }
  // Anything else in the list would make it longer.
  if (names_of(wanted).size() == std::string_view(setting).size()) return wanted;
  fail(ErrorKind::Target, "with ", name_of(isa), " on this machine, SARDONYX_FEATURES must be 'none'",
       possible ? cat(" or some of '", names_of(possible), "'") : "", ", got '", setting, "'");
}

}  // namespace sardonyx::cpu
