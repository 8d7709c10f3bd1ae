// Attention for a few queries. Each block takes one query and a stretch of the keys, so that even one
// sequence fills the device. The last of a query's blocks to finish merges their sums, always in the same
// order.
#include "targets/cuda/kernels/scoring.cuh"

namespace sardonyx::cuda::kernels {

template <DType Query, DType Key, DType Value, int Lanes, class Scores, class Out>
struct AttendAlongKeys {
  using Index = typename Out::Index;
  static constexpr bool kNeedsAllRegisters = true;
  static constexpr int kTeam = 8;  // threads that share a key
  static constexpr int kKeysPerTeam = kKeysPerBlock * kTeam / kThreads;
  static constexpr int kSlots = 16;  // threads that share a value
  static constexpr int kMembers = kThreads / kSlots;
  struct Shared {
    float weights[kKeysPerBlock];
    float sums[kMembers][kSlots * Lanes];
    float of_warps[kWarps];
    bool is_last;
  };
  struct Place {
    Index batch, position, head, group;
    Index first_key, count;
  };

  Heads<Query> query;
  Heads<Key> key;
  Heads<Value> value;
  Scores scoring;
  Out out;
  float* partials;  // [row, stretch]: the sums, then the largest score and the total of the weights
  unsigned* tickets;
  Word first_row, keys, depth, features;
  Extent stretches, heads, queries, heads_per_group;

  void run(Shared& shared) const {
    Index row = blockIdx.x;
    const Index stretch = stretches.peel(row);
    Place at{.batch = row + Index(first_row), .first_key = stretch * kKeysPerBlock};
    at.group = at.head = heads.peel(at.batch);
    at.position = queries.peel(at.batch);
    heads_per_group.peel(at.group);
    at.count = smaller<Index>(kKeysPerBlock, Index(keys) - at.first_key);

    float* const of_row = partials + row * Index(stretches.size) * width();
    float* const own = of_row + stretch * width();
    find_scores(at, shared);
    weigh(own + features, shared);
    add_values(at, own, shared);

    __threadfence();
    __syncthreads();
    const unsigned last = stretches.size - 1;
    if (threadIdx.x == 0) shared.is_last = atomicInc(&writable_global(tickets + row), last) == last;
    __syncthreads();
    if (!shared.is_last) return;
    __threadfence();
    merge(row + Index(first_row), at.head, of_row, shared);
  }

  Index width() const { return Index(features) + 2; }

  template <DType D>
  static Pack<float, Lanes> load(const Heads<D>& tensor, Index batch, Index head, Index position,
                                 Index feature) {
    const auto stored = global(
        reinterpret_cast<const Pack<Stored<D>, Lanes>*>(tensor.address(batch, head, position, feature)));
    Pack<float, Lanes> values;
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) values.lanes[lane] = widen_element<D>(stored.lanes[lane]);
    return values;
  }

  void find_scores(const Place& at, Shared& shared) const {
    const int member = threadIdx.x % kTeam, first = threadIdx.x / kTeam * kKeysPerTeam;
    float products[kKeysPerTeam] = {};
    for (Index feature = member * Lanes; feature < Index(depth); feature += kTeam * Lanes) {
      const auto asked = load(query, at.batch, at.head, at.position, feature);
#pragma unroll
      for (int i = 0; i < kKeysPerTeam; ++i) {
        if (first + i >= at.count) continue;
        const auto offered = load(key, at.batch, at.group, at.first_key + first + i, feature);
#pragma unroll
        for (int lane = 0; lane < Lanes; ++lane)
          products[i] = fused_multiply_add(asked.lanes[lane], offered.lanes[lane], products[i]);
      }
    }
    float product = 0;
#pragma unroll
    for (int i = 0; i < kKeysPerTeam; ++i) {
      const float sum = fold_lanes<Sum<float>>(products[i], kTeam);
      if (member == i) product = sum;
    }
    if (const int own = first + member; member < kKeysPerTeam) {
      shared.weights[own] = own < at.count
                                ? scoring.score(product, at.batch, at.head, at.position, at.first_key + own)
                                : minus_infinity();
    }
    __syncthreads();
  }

  void weigh(float* statistics, Shared& shared) const {
    const Group block(kBlockShift);
    const bool has_key = threadIdx.x < kKeysPerBlock;
    const float score = has_key ? shared.weights[threadIdx.x] : minus_infinity();
    const float largest = block.fold<Max<float>>(score, shared.of_warps), weight = weight_of(score, largest);
    if (has_key) shared.weights[threadIdx.x] = or_zero(weight);
    const float total = block.fold<Sum<float>>(weight, shared.of_warps);
    if (threadIdx.x < 2) writable_global(statistics + threadIdx.x) = threadIdx.x == 0 ? largest : total;
  }

  // Hidden keys have no weight, but a NaN among their values must still reach the result.
  void add_values(const Place& at, float* sums, Shared& shared) const {
    const int slot = threadIdx.x % kSlots, member = threadIdx.x / kSlots;
    for (Index first = 0; first < Index(features); first += kSlots * Lanes) {
      const Index feature = first + slot * Lanes;
      float own[Lanes] = {};
#pragma unroll
      for (int i = 0; i < kKeysPerBlock; i += kMembers) {
        if (i + member >= at.count || feature >= Index(features)) continue;
        const auto values = load(value, at.batch, at.group, at.first_key + i + member, feature);
#pragma unroll
        for (int lane = 0; lane < Lanes; ++lane)
          own[lane] = fused_multiply_add(shared.weights[i + member], values.lanes[lane], own[lane]);
      }
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane) shared.sums[member][slot * Lanes + lane] = own[lane];
      __syncthreads();
      if (threadIdx.x < kSlots * Lanes && first + Index(threadIdx.x) < Index(features)) {
        float sum = 0;
#pragma unroll
        for (int other = 0; other < kMembers; ++other) sum += shared.sums[other][threadIdx.x];
        writable_global(sums + first + threadIdx.x) = sum;
      }
      __syncthreads();
    }
  }

  void merge(Index row, Index head, const float* of_row, Shared& shared) const {
    const Group block(kBlockShift);
    const auto read = [&](Index stretch, Index word) {
      return fresh_global(of_row + stretch * width() + word);
    };
    const Index count = stretches.size, at_largest = features;
    float largest = scoring.sink(head), total = 0;
    for (Index i = threadIdx.x; i < count; i += kThreads)
      largest = Max<float>::combine(largest, read(i, at_largest));
    largest = block.fold<Max<float>>(largest, shared.of_warps);
    for (Index i = threadIdx.x; i < count; i += kThreads)
      total += weight_of(read(i, at_largest), largest) * read(i, at_largest + 1);
    total = block.fold<Sum<float>>(total, shared.of_warps) + weight_of(scoring.sink(head), largest);
    for (Index feature = threadIdx.x; feature < Index(features); feature += kThreads) {
      float sum = 0;
      for (Index i = 0; i < count; ++i)
        sum = fused_multiply_add(or_zero(weight_of(read(i, at_largest), largest)), read(i, feature), sum);
      out.write(row * Index(features) + feature, Pack<float, 1>{scoring.result(sum, total, keys > 0)});
    }
  }
};

}  // namespace sardonyx::cuda::kernels
