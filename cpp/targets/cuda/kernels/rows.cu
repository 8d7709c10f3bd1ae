// Softmax and Normalize: three passes over a row that is, as far as it fits, read once into registers.
#include "targets/cuda/kernels/group.cuh"

namespace sardonyx::cuda::kernels {

// One thread's part of its group's row.
template <class In>
class RowPart {
 public:
  using T = typename In::Result;
  using Index = typename In::Index;
  using Values = Pack<T, In::kLanes>;
  struct Shared {
    T of_warps[kWarps];
  };

  RowPart(const In& in, const Rows& rows, Shared& shared)
      : in_(in), shared_(shared), group_(rows.group_shift) {
    const Index row = rows.share<Index>().first_slot + group_.slot;
    first_ = row * Index(rows.length) + group_.member * In::kLanes;
    end_ = row < Index(rows.count) ? (row + 1) * Index(rows.length) : 0;
#pragma unroll
    for (int i = 0; i < kCachedPacks; ++i) {
      if (position(i) < end_) cached_[i] = in.read(position(i));
    }
  }

  // Combines term(x) over the whole row.
  template <class F, class Term>
  T fold(T state, Term term) const {
    visit([&](Index, const Values& values) {
#pragma unroll
      for (const T x : values.lanes) state = F::combine(state, term(x));
    });
    return group_.fold<F>(state, shared_.of_warps);
  }

  template <class Out, class Term>
  void write(const Out& out, Term term) const {
    visit([&](Index at, Values values) {
#pragma unroll
      for (T& x : values.lanes) x = term(x);
      out.write(at, values);
    });
  }

 private:
  Index position(Index pack) const { return first_ + pack * group_.size * In::kLanes; }

  template <class Visit>
  void visit(Visit each) const {
#pragma unroll
    for (int i = 0; i < kCachedPacks; ++i) {
      if (position(i) < end_) each(position(i), cached_[i]);
    }
#pragma unroll 1
    for (Index i = kCachedPacks; position(i) < end_; ++i) each(position(i), in_.read(position(i)));
  }

  const In& in_;
  Shared& shared_;
  Group group_;
  Index first_, end_;
  Values cached_[kCachedPacks];
};

template <class In, class Out, bool Logarithm>
struct Softmax {
  using T = typename In::Result;
  using Shared = typename RowPart<In>::Shared;
  In in;
  Out out;
  Rows rows;

  void run(Shared& shared) const {
    const RowPart<In> row(in, rows, shared);
    const T largest = row.template fold<Max<T>>(minus_infinity(), [](T x) { return x; });
    const auto weight = [=](T x) { return apply_scalar<ScalarOp::Exp>(x - largest); };
    if constexpr (Logarithm) {
      // The largest terms are counted apart, or they would swallow a small remainder.
      const T others = row.template fold<Sum<T>>(0, [=](T x) { return x - largest == 0 ? 0 : weight(x); });
      const T ties = row.template fold<Sum<T>>(0, [=](T x) { return static_cast<T>(x - largest == 0); });
      const T offset = apply_scalar<ScalarOp::Log1p>(others + (ties - 1));
      row.write(out, [=](T x) { return x - largest - offset; });
    } else {
      const T scale = 1 / row.template fold<Sum<T>>(0, weight);
      row.write(out, [=](T x) { return weight(x) * scale; });
    }
  }
};

template <class In, class Out, bool Center>
struct Normalize {
  using T = typename In::Result;
  using Shared = typename RowPart<In>::Shared;
  In in;
  Out out;
  Rows rows;
  double epsilon;

  void run(Shared& shared) const {
    const RowPart<In> row(in, rows, shared);
    T mean = 0;
    if constexpr (Center) mean = row.template fold<Sum<T>>(0, [](T x) { return x; }) / T(rows.length);
    const T squares = row.template fold<Sum<T>>(0, [=](T x) { return (x - mean) * (x - mean); });
    const T scale = 1 / apply_scalar<ScalarOp::Sqrt>(squares / T(rows.length) + T(epsilon));
    row.write(out, [=](T x) { return (x - mean) * scale; });
  }
};

}  // namespace sardonyx::cuda::kernels
