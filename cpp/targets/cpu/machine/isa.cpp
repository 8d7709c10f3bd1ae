// Finds the instruction sets that this machine has.
#include "targets/cpu/machine/isa.h"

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

}  // namespace sardonyx::cpu
