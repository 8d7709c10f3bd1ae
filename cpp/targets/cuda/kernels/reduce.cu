// Reductions. Long rows are cut into stretches, whose states MergeStretches combines in a fixed order.
#include "targets/cuda/kernels/group.cuh"

namespace sardonyx::cuda::kernels {

template <class F, class Out>
struct Totals {
  using State = typename F::State;
  using Index = typename Out::Index;
  Out out;
  Rows rows;
  Word identity;
  State* partials;  // [row, stretch]; null if the results are final

  void deliver(Index row, Index stretch, State state) const {
    if (partials) {
      writable_global(partials + row * Index(rows.stretches.size) + stretch) = state;
    } else {
      finish(row, state);
    }
  }
  void finish(Index row, State state) const {
    out.write(row, Pack<typename F::Result, 1>{F::finish(state, rows.length)});
  }
};

// `in` is [row, element]: a group reads along its row.
template <class F, class In, class Out>
struct ReduceRows {
  using State = typename F::State;
  using Index = typename In::Index;
  struct Shared {
    State of_warps[kWarps];
  };
  In in;
  Totals<F, Out> totals;

  void run(Shared& shared) const {
    const Rows& rows = totals.rows;
    const Group group(rows.group_shift);
    const auto share = rows.share<Index>();
    const Index row = share.first_slot + group.slot;
    const Index end = row < Index(rows.count) ? share.end : 0;
    State state = F::start(totals.identity);
    for (Index at = share.begin + group.member * In::kLanes; at < end; at += group.size * In::kLanes) {
      const auto elements = in.read(row * Index(rows.length) + at);
#pragma unroll
      for (int lane = 0; lane < In::kLanes; ++lane)
        state = F::combine(state, F::lift(elements.lanes[lane], at + lane));
    }
    state = group.fold<F>(state, shared.of_warps);
    if (group.member == 0 && row < Index(rows.count)) totals.deliver(row, share.stretch, state);
  }
};

// `in` is [element, row]: neighbouring threads and lanes take neighbouring rows, and a group is spread over
// the block.
template <class F, class In, class Out>
struct ReduceColumns {
  using State = typename F::State;
  using Index = typename In::Index;
  static constexpr int kLanes = In::kLanes;
  struct Shared {
    State states[kLanes][kThreads];
  };
  In in;
  Totals<F, Out> totals;

  void run(Shared& shared) const {
    const Rows& rows = totals.rows;
    const int members = 1 << rows.group_shift, slots = kThreads / members;
    const int slot = threadIdx.x % slots, member = threadIdx.x / slots;
    const auto share = rows.share<Index>();
    const Index row = (share.first_slot + slot) * kLanes;
    const bool has_rows = row < Index(rows.count);
    State states[kLanes];
#pragma unroll
    for (State& state : states) state = F::start(totals.identity);
    for (Index at = share.begin + member; has_rows && at < share.end; at += members) {
      const auto elements = in.read(at * Index(rows.count) + row);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane)
        states[lane] = F::combine(states[lane], F::lift(elements.lanes[lane], at));
    }
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) shared.states[lane][threadIdx.x] = states[lane];
    __syncthreads();
    for (int lane = member; has_rows && lane < kLanes; lane += members) {
      State state = shared.states[lane][slot];
      for (int other = 1; other < members; ++other)
        state = F::combine(state, shared.states[lane][other * slots + slot]);
      totals.deliver(row + lane, share.stretch, state);
    }
  }
};

// A warp for each row.
template <class F, class Out>
struct MergeStretches {
  using Index = typename Out::Index;
  struct Shared {};
  Totals<F, Out> totals;

  void run(Shared&) const {
    const Index row = Index(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    const int count = row < Index(totals.rows.count) ? totals.rows.stretches.size : 0;
    auto state = F::start(totals.identity);
    for (int at = lane; at < count; at += kWarpSize)
      state = F::combine(state, global(totals.partials + row * count + at));
    state = fold_lanes<F>(state, kWarpSize);
    if (lane == 0 && count > 0) totals.finish(row, state);
  }
};

}  // namespace sardonyx::cuda::kernels
