// Attention for a tile of queries, one tile of keys at a time, so that the scores never leave the block.
//
// Each row keeps its largest score so far, and its sums are scaled down whenever that rises.
#include "targets/cuda/kernels/scoring.cuh"
#include "targets/cuda/kernels/tiles.cuh"

namespace sardonyx::cuda::kernels {

struct Weights {
  float rows[kProductTile][kProductTile + 1];

  using Place = int;
  bool is_dense_in_depth() const { return true; }
  int line(int row) const { return row; }
  int step(int key) const { return key; }
  float fetch(int row, int key) const { return key < kProductTile ? rows[row][key] : 0; }
};

// A block computes Slabs tiles of the result's features.
template <DType Query, DType Key, DType Value, int Slabs, class Scores, class Out>
struct Attend {
  using Index = typename Out::Index;
  using Square = float[kSquare][kSquare];
  static constexpr bool kNeedsAllRegisters = true;
  struct Shared {
    Panels<float> panels;
    Weights weights;
    float of_warps[kWarps];
  };
  Heads<Query> query;
  Heads<Key> key;
  Heads<Value> value;
  Scores scoring;
  Out out;
  const Stored<Query>* draft;  // null, or what a library has computed, without the epilogue
  Word is_draft_in_place;      // in the result, which needs no more than that
  Word queries, keys, depth, features;
  Extent heads, heads_per_group, query_tiles, feature_blocks;

  void run(Shared& shared) const {
    Index batch = blockIdx.x;
    const Index first_feature = feature_blocks.peel(batch) * Slabs * kProductTile;
    const Index first_query = query_tiles.peel(batch) * kProductTile;
    const Index head = heads.peel(batch);
    Index group = head;
    heads_per_group.peel(group);
    const Index own_query = first_query + first_row_of_square();
    if (draft && !doubts_draft(batch, head, first_query, first_feature, shared)) {
      if (!is_draft_in_place) finish_draft(batch, head, first_query, first_feature);
      return;
    }

    Square sums[Slabs] = {};
    float largest[kSquare], totals[kSquare] = {};
#pragma unroll
    for (float& score : largest) score = scoring.sink(head);

    for (Index first_key = 0; first_key < Index(keys); first_key += kProductTile) {
      Square scores = {};
      // Hidden keys have no weight, but a NaN among their values must still reach the result.
      if (first_key < first_query + kProductTile + Index(scoring.causal_offset)) {
        multiply_tile(positions_of(query, batch, head, first_query, queries),
                      positions_of(key, batch, group, first_key, keys), Index(depth), shared.panels, scores);
      }
#pragma unroll
      for (int i = 0; i < kSquare; ++i) {
        const float shrink = weigh(scores[i], batch, head, own_query + i, first_key, largest[i]);
        totals[i] *= shrink;
#pragma unroll
        for (int j = 0; j < kSquare; ++j) {
          totals[i] += scores[i][j];
          shared.weights.rows[first_row_of_square() + i][first_column_of_square() + j] =
              or_zero(scores[i][j]);
#pragma unroll
          for (Square& slab : sums) slab[i][j] *= or_zero(shrink);
        }
      }
      __syncthreads();
      const Index count = smaller<Index>(kProductTile, Index(keys) - first_key);
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        const Index feature = first_feature + slab * kProductTile;
        const Lines<Value, Index> columns{value.address(batch, group, first_key, feature),
                                          Index(features) - feature, Index(value.strides[3]), count,
                                          Index(value.strides[2])};
        multiply_tile(shared.weights, columns, count, shared.panels, sums[slab]);
      }
    }

#pragma unroll
    for (int i = 0; i < kSquare; ++i) {
      const float total =
          fold_lanes<Sum<float>>(totals[i], kSquares) + weight_of(scoring.sink(head), largest[i]);
      const Index row = (batch * Index(queries) + own_query + i) * Index(heads.size) + head;
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        const Index feature = first_feature + slab * kProductTile + first_column_of_square();
#pragma unroll
        for (float& sum : sums[slab][i]) sum = scoring.result(sum, total, keys > 0);
        if (own_query + i < Index(queries))
          out.write_some(row * Index(features) + feature, sums[slab][i], Index(features) - feature);
      }
    }
  }

  // Whether some row of the tile starts with zero or NaN there.
  bool doubts_draft(Index batch, Index head, Index first_query, Index feature, Shared& shared) const {
    const Index position = first_query + threadIdx.x;
    float doubts = 0;
    if (threadIdx.x < kProductTile && position < Index(queries)) {
      const Index row = (batch * Index(queries) + position) * Index(heads.size) + head;
      const float first = widen_element<Query>(global(draft + row * Index(features) + feature));
      doubts = first < 0 || first > 0 ? 0 : 1;
    }
    return Group(kBlockShift).fold<Sum<float>>(doubts, shared.of_warps) > 0;
  }

  void finish_draft(Index batch, Index head, Index first_query, Index first_feature) const {
    constexpr int kWidth = Slabs * kProductTile, kLanes = Out::kLanes;
#pragma unroll 1
    for (int i = threadIdx.x * kLanes; i < kProductTile * kWidth; i += kThreads * kLanes) {
      const Index position = first_query + i / kWidth, feature = first_feature + i % kWidth;
      if (position >= Index(queries) || feature >= Index(features)) continue;
      const Index at =
          ((batch * Index(queries) + position) * Index(heads.size) + head) * Index(features) + feature;
      const auto stored = global(reinterpret_cast<const Pack<Stored<Query>, kLanes>*>(draft + at));
      Pack<float, kLanes> sums;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) sums.lanes[lane] = widen_element<Query>(stored.lanes[lane]);
      out.write(at, sums);
    }
  }

  template <DType D>
  Lines<D, Index> positions_of(const Heads<D>& tensor, Index batch, Index head, Index first,
                               Index count) const {
    return {tensor.address(batch, head, first, Index(0)), count - first, Index(tensor.strides[2]),
            Index(depth), Index(tensor.strides[3])};
  }

  // Turns this thread's products in one row into weights, and returns the factor for the row's earlier ones.
  float weigh(float (&scores)[kSquare], Index batch, Index head, Index row, Index first_key,
              float& largest) const {
    const float earlier = largest;
#pragma unroll
    for (int j = 0; j < kSquare; ++j) {
      const Index column = first_key + first_column_of_square() + j;
      const bool exists = row < Index(queries) && column < Index(keys);
      scores[j] = exists ? scoring.score(scores[j], batch, head, row, column) : minus_infinity();
      largest = Max<float>::combine(largest, scores[j]);
    }
    largest = fold_lanes<Max<float>>(largest, kSquares);
#pragma unroll
    for (float& score : scores) score = weight_of(score, largest);
    return weight_of(earlier, largest);
  }
};

}  // namespace sardonyx::cuda::kernels
