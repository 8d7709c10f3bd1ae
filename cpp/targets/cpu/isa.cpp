// Finds the instruction sets that this machine has.
#include "targets/cpu/isa.h"

#include <cstdlib>

#include "core/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace sardonyx::cpu {
namespace {

Isa detect() {
#ifdef __x86_64__
  // The builtin also checks that the system saves the wide registers, but Clang's does not know F16C.
  unsigned a = 0, b = 0, features = 0, d = 0;
  __get_cpuid(1, &a, &b, &features, &d);
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi") &&
      __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("popcnt") && (features & bit_F16C)) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? Isa::Avx512 : Isa::Avx2;
  }
#endif
  return Isa::Baseline;
}

// AMD's cores from Zen 3 on, whose two adders share no port with the multipliers.
bool has_separate_adders() {
#ifdef __x86_64__
  constexpr unsigned kZen3 = 0x19;
  unsigned version = 0, b = 0, c = 0, d = 0;
  __get_cpuid(1, &version, &b, &c, &d);
  return __builtin_cpu_is("amd") && (version >> 8 & 0xf) + (version >> 20 & 0xff) >= kZen3;
#else
  return false;
#endif
}

}  // namespace

const char* name_of(Isa isa) {
  if (isa != Isa::Baseline) return isa == Isa::Avx2 ? "avx2" : "avx512";
#ifdef __aarch64__
  return "neon";
#else
  return "baseline";
#endif
}

Isa best_isa() {
  static const Isa best = detect();
  return best;
}

Isa chosen_isa() {
  const char* setting = std::getenv("SARDONYX_ISA");
  if (!setting || !*setting) return best_isa();
  const std::string_view wanted = setting;
  if (wanted == "baseline") return Isa::Baseline;
  std::vector<std::string> names;
  for (const Isa isa : {Isa::Baseline, Isa::Avx2, Isa::Avx512}) {
    if (isa > best_isa()) break;
    if (wanted == name_of(isa)) return isa;
    names.emplace_back(name_of(isa));
  }
  fail(ErrorKind::Target, "SARDONYX_ISA must name an instruction set that this machine has, one of ", names,
       ", got '", wanted, "'");
}

bool pairs_products(Isa isa) {
  static const bool pays = has_separate_adders();
  const char* setting = std::getenv("SARDONYX_PAIRING");
  const std::string_view wanted = setting ? setting : "";
  if (!wanted.empty() && wanted != "0" && wanted != "1")
    fail(ErrorKind::Target, "SARDONYX_PAIRING must be 0 or 1, got '", wanted, "'");
  return isa == Isa::Avx2 && (wanted.empty() ? pays : wanted == "1");
}

}  // namespace sardonyx::cpu
