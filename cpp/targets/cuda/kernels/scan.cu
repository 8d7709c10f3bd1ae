// Running totals, and the compaction that they give. A stretch starts from the totals of those before it.
#include "targets/cuda/kernels/group.cuh"

namespace sardonyx::cuda::kernels {

template <class F, class In>
struct Scanner {
  using T = typename F::State;
  using Index = typename In::Index;
  using Values = Pack<T, In::kLanes>;
  struct Shared {
    T of_warps[kWarps];
  };
  In in;
  Rows rows;
  Word identity;
  const T* partials;  // [row, stretch], from ReduceRows

  // Calls emit(position, totals before each lane, totals after it).
  template <class Emit>
  void scan(Shared& shared, Emit emit) const {
    const Group group(rows.group_shift);
    const auto share = rows.share<Index>();
    const Index row = share.first_slot + group.slot;
    const bool has_row = row < Index(rows.count);
    T carry = F::start(identity);
    if (share.stretch > 0) {
      for (Index at = group.member; has_row && at < share.stretch; at += group.size) {
        carry = F::combine(carry, global(partials + row * Index(rows.stretches.size) + at));
      }
      carry = group.fold<F>(carry, shared.of_warps);
    }
    for (Index step = share.begin; step < share.end; step += group.size * In::kLanes) {
      const Index at = step + group.member * In::kLanes, position = row * Index(rows.length) + at;
      const bool has_elements = has_row && at < share.end;
      Values elements{};
      T total = F::start(identity);
      if (has_elements) {
        elements = in.read(position);
#pragma unroll
        for (const T element : elements.lanes) total = F::combine(total, element);
      }
      total = group.scan<F>(total, carry, shared.of_warps);
      Values before, after;
#pragma unroll
      for (int lane = 0; lane < In::kLanes; ++lane) {
        before.lanes[lane] = total;
        after.lanes[lane] = total = F::combine(total, elements.lanes[lane]);
      }
      if (has_elements) emit(position, before, after);
    }
  }
};

template <class F, class In, class Out>
struct Scan {
  using Shared = typename Scanner<F, In>::Shared;
  Scanner<F, In> scanner;
  Out out;
  Word exclusive;

  void run(Shared& shared) const {
    scanner.scan(shared, [&](auto position, auto before, auto after) {
      if (exclusive) after = before;
      out.write(position, after);
    });
  }
};

// `in` is one row of zeros and ones. The count of ones before a one is the row that takes its coordinates.
template <class F, class In, class Coordinate, int Rank>
struct Compact {
  using Shared = typename Scanner<F, In>::Shared;
  using Index = typename In::Index;
  Scanner<F, In> scanner;
  Extent extents[Rank];
  Coordinate* coordinates;
  Word capacity;

  void run(Shared& shared) const {
    scanner.scan(shared, [&](Index position, auto before, auto after) {
#pragma unroll
      for (int lane = 0; lane < In::kLanes; ++lane) {
        const Word row = before.lanes[lane];
        if (after.lanes[lane] == row || row >= capacity) continue;
        Index rest = position + lane;
#pragma unroll
        for (int axis = Rank - 1; axis >= 0; --axis) {
          writable_global(coordinates + row * Rank + axis) = axis == 0 ? rest : extents[axis].peel(rest);
        }
      }
    });
  }
};

}  // namespace sardonyx::cuda::kernels
