// Instruction sets: which one to use, and how a driver reaches the loops that were built for it.
//
// isa/foo.h declares a plain struct of function pointers. isa/foo.cpp, built once per instruction set, ends
// with SARDONYX_EXPORT_LOOPS(FooLoops, {...}). A driver calls loops<FooLoops>(isa).
#pragma once

#include <cstdint>

namespace sardonyx::cpu {

// Each includes those before it. Baseline is SSE2 on x86-64 and NEON on aarch64.
enum class Isa : uint8_t { Baseline, Avx2, Avx512 };

const char* name_of(Isa isa);
Isa best_isa();  // of this machine
// best_isa(), or the lower one that SARDONYX_ISA names now. TargetError if it names none that runs here.
Isa chosen_isa();

template <class Loops, Isa isa>
const Loops& exported_loops();

template <class Loops>
const Loops& loops([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::Avx512) return exported_loops<Loops, Isa::Avx512>();
  if (isa == Isa::Avx2) return exported_loops<Loops, Isa::Avx2>();
#endif
  return exported_loops<Loops, Isa::Baseline>();
}

}  // namespace sardonyx::cpu
