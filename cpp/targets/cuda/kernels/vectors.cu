// A few rows times a large matrix, as in decoding: the time is that of reading the weights, so they are read
// once, in the form in which they are stored.
//
// Weights are columns that are dense along the depth. fetch() gives a run of kLanes of them; at() is one of
// those as a number.
#include "targets/cuda/kernels/group.cuh"
#include "targets/cuda/kernels/tiles.cuh"

namespace sardonyx::cuda::kernels {

template <DType D, int Lanes>
struct PlainWeights {
  using T = Compute<D>;
  static constexpr int kLanes = Lanes;
  const Stored<D>* data;
  Word column_stride;

  struct Run {
    Pack<Stored<D>, Lanes> stored;
    T at(int lane) const { return widen_element<D>(stored.lanes[lane]); }
  };

  template <class Index>
  Run fetch(Index column, Index depth) const {
    return {global(
        reinterpret_cast<const Pack<Stored<D>, Lanes>*>(data + column * Index(column_stride) + depth))};
  }
};

// A scale or a zero point for each block of each column.
template <DType D>
struct BlockTable {
  const Stored<D>* data;
  Word column_stride, block_stride;

  template <class Index>
  float at(Index column, Index block) const {
    return widen_element<D>(global(data + column * Index(column_stride) + block * Index(block_stride)));
  }
};

// Codes in fields of Bits bits, lowest first. A run is whole words, and lies in one block.
template <DType Code, int Bits, int Lanes, DType Scale, DType Zero>
struct CodedWeights {
  using T = float;
  using Words = Pack<unsigned, Lanes * Bits / 32>;
  static constexpr int kLanes = Lanes;
  const unsigned char* codes;
  Word column_bytes;
  BlockTable<Scale> scales;
  BlockTable<Zero> zero_points;
  Extent block;

  struct Run {
    Words words;
    float scale, zero_point;

    // An integer field is not converted. Where it lies, it is made the low bits of a float whose unit is
    // there: one logical instruction, and a subtraction that the zero point needs anyway.
    float centred(int lane) const {
      constexpr unsigned kField = (1u << Bits) - 1;
      constexpr bool kIsSigned = Code == DType::Int8 || Code == DType::Int4 || Code == DType::Int2;
      constexpr unsigned kSign = kIsSigned ? 1u << (Bits - 1) : 0;
      const unsigned half = words.lanes[lane * Bits / 32] >> (lane * Bits & 16);
      const int shift = lane * Bits % 16, exponent = formats::kFloatMantissaBits - shift;
      if constexpr (Format<Code>::kIsFloat) {
        return widen_element<Code>(half >> shift & kField) - zero_point;
      } else {
        const unsigned power = unsigned(127 + exponent) << formats::kFloatMantissaBits;
        const float biased = reinterpret<float>((half & kField << shift) ^ (power | kSign << shift));
        const float bias = (1u << exponent) + kSign;
        constexpr bool kAddsExactly = !Format<Zero>::kIsFloat && sizeof(Stored<Zero>) <= 2;
        return kAddsExactly ? biased - (bias + zero_point) : biased - bias - zero_point;
      }
    }
    // Scaling a sum instead would let its terms overflow or vanish, and hide a zero from an infinite scale.
    float at(int lane) const { return centred(lane) * scale; }
  };

  template <class Index>
  Run fetch(Index column, Index depth) const {
    const auto* first = codes + column * Index(column_bytes) + depth / (8 / Bits);
    block.peel(depth);
    return {global(reinterpret_cast<const Words*>(first)), scales.at(column, depth),
            zero_points.at(column, depth)};
  }
};

// A group of threads takes kColumnsPerGroup columns, and Height rows of `a`, which is dense.
template <DType A, int Height, class Weights, class Out>
struct MultiplyVectors {
  using T = typename Weights::T;
  using Index = typename Out::Index;
  static constexpr bool kNeedsAllRegisters = true;
  static constexpr int kLanes = Weights::kLanes;
  static constexpr int kWidest = kWidestAccess / sizeof(Stored<A>);
  static constexpr int kStep = kLanes < kWidest ? kLanes : kWidest;
  static constexpr int kCount = Height * kColumnsPerGroup;

  struct Sums {
    T values[kCount];
    static Sums combine(Sums sums, const Sums& more) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums.values[i] = Sum<T>::combine(sums.values[i], more.values[i]);
      return sums;
    }
  };
  struct Shared {
    Sums of_warps[kWarps];
  };

  const Stored<A>* a;
  Weights weights;
  Out out;
  Word rows, columns, depth, group_shift;
  Extent row_groups;

  void run(Shared& shared) const {
    const Group group(group_shift);
    Index block = blockIdx.x;
    const Index first_row = row_groups.peel(block) * Height;
    const Index first_column = (block * (kThreads >> group_shift) + group.slot) * kColumnsPerGroup;
    const Index end = first_column < Index(columns) ? Index(depth) : 0;
    Sums sums{};
    for (Index k = group.member * kLanes; k < end; k += group.size * kLanes)
      sums = Sums::combine(sums, products(first_row, first_column, k));
    sums = group.fold<Sums>(sums, shared.of_warps);

    for (int own = group.member; own < kCount; own += group.size) {
      const Index row = first_row + own / kColumnsPerGroup, column = first_column + own % kColumnsPerGroup;
      T sum = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) sum = i == own ? sums.values[i] : sum;
      if (row < Index(rows) && column < Index(columns))
        out.write(row * Index(columns) + column, Pack<T, 1>{sum});
    }
  }

  // Past the last row or column, that one is taken again.
  Sums products(Index first_row, Index first_column, Index k) const {
    typename Weights::Run runs[kColumnsPerGroup];
#pragma unroll
    for (int j = 0; j < kColumnsPerGroup; ++j)
      runs[j] = weights.fetch(smaller(first_column + j, Index(columns) - 1), k);
    Sums sums{};
#pragma unroll
    for (int first = 0; first < kLanes; first += kStep) {
#pragma unroll
      for (int i = 0; i < Height; ++i) {
        const Index at = smaller(first_row + i, Index(rows) - 1) * Index(depth) + k + first;
        const auto stored = global(reinterpret_cast<const Pack<Stored<A>, kStep>*>(a + at));
#pragma unroll
        for (int lane = 0; lane < kStep; ++lane) {
          const T x = widen_element<A>(stored.lanes[lane]);
#pragma unroll
          for (int j = 0; j < kColumnsPerGroup; ++j) {
            T& sum = sums.values[i * kColumnsPerGroup + j];
            sum = multiply_add(x, runs[j].at(first + lane), sum);
          }
        }
      }
    }
    return sums;
  }
};

// Into dense columns, for a product with many rows.
template <class Weights, DType To, class Index>
struct Dequantize {
  static constexpr int kLanes = Weights::kLanes;
  Weights weights;
  Stored<To>* out;
  Word count;
  Extent depth;

  void run() const {
    const Index position = global_thread<Index>() * kLanes;
    if (position >= Index(count)) return;
    Index column = position;
    const Index k = depth.peel(column);
    const auto codes = weights.fetch(column, k);
    Pack<Stored<To>, kLanes> values;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) values.lanes[lane] = narrow_element<To>(codes.at(lane));
    writable_global(reinterpret_cast<Pack<Stored<To>, kLanes>*>(out + position)) = values;
  }
};

}  // namespace sardonyx::cuda::kernels
