// Softmax and normalisation. Each takes a few rows through one pass before the next, so that the slow steps
// between passes (folding lanes, dividing, a square root) overlap from row to row.
#include "targets/cpu/reduce/isa/rows.h"

#include "targets/cpu/reduce/isa/combine.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int64_t kMaxBatch = 16;
// A batch and its result stay in L1.
constexpr int64_t kBatchBytes = 8 << 10;
// Long rows are summed in pieces of this many vectors, whose sums are added as doubles.
constexpr int64_t kPieceVectors = 64;

SARDONYX_VECTOR_INLINE Floats shifted_exp(Floats x) { return exp_of_nonpositive(x); }
SARDONYX_VECTOR_INLINE Doubles shifted_exp(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_exp(x[i]);
  return x;
}

SARDONYX_VECTOR_INLINE Floats log_of_one_plus(Floats x) { return log1p(x); }
SARDONYX_VECTOR_INLINE Doubles log_of_one_plus(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_log1p(x[i]);
  return x;
}

// to[i] = function(from[i]), which may be the same element.
template <class T, class Function>
SARDONYX_VECTOR_INLINE void transform(const T* from, T* to, int64_t length, Function function) {
  constexpr int N = kLanes<T>;
  if (length < N) return store_first(to, function(load_first(from, length)), length);
  const auto last = function(load(from + length - N));
#pragma GCC unroll 2
  for (int64_t i = 0; i < length - N; i += N) store(to + i, function(load(from + i)));
  store(to + length - N, last);
}

// The sum of e^(x - largest), whose terms are stored.
template <class T>
SARDONYX_VECTOR_INLINE double sum_exponentials(const T* from, T* to, int64_t length, T largest) {
  constexpr int N = kLanes<T>;
  double total = 0;
  for (int64_t start = 0; start < length; start += kPieceVectors * N) {
    const int64_t end = min(length, start + kPieceVectors * N);
    Vector<T> even{}, odd{};
    int64_t i = start;
    for (; i + 2 * N <= end; i += 2 * N) {
      // Memory is idle during this pass, so the next batch is fetched.
      __builtin_prefetch(from + i + kBatchBytes / sizeof(T));
      __builtin_prefetch(to + i + kBatchBytes / sizeof(T));
      const auto a = shifted_exp(load(from + i) - largest), b = shifted_exp(load(from + i + N) - largest);
      even += a;
      odd += b;

      store(to + i, a);
      store(to + i + N, b);
    }
    for (; i < end; i += N) {
      const int64_t count = min<int64_t>(N, end - i);
      const auto term = shifted_exp(load_rest(from + i, count, -T(kInfinity)) - largest);
      even += term;
      store_first(to + i, term, count);
    }
    total += sum_lanes(even + odd);
  }
  return total;
}

// The same sum less 1. The largest terms are counted apart, or they would swallow a small remainder.
template <class T>
SARDONYX_VECTOR_INLINE double sum_other_exponentials(const T* from, int64_t length, T largest) {
  constexpr int N = kLanes<T>;
  double others = 0, ties = -1;
  for (int64_t start = 0; start < length; start += kPieceVectors * N) {
    const int64_t end = min(length, start + kPieceVectors * N);
    Vector<T> below{}, level{};
    for (int64_t i = start; i < end; i += N) {
      const auto x = (i + N <= end ? load(from + i) : load_rest(from + i, end - i, -T(kInfinity))) - largest;
      below += x == 0 ? Vector<T>{} : shifted_exp(x);
      level += x == 0 ? splat<T>(1) : Vector<T>{};
    }
    others += sum_lanes(below);
    ties += sum_lanes(level);
  }
  return others + ties;
}

// Calls body(input, output, count) on batches of rows.
template <class T, class Body>
SARDONYX_VECTOR_INLINE void in_batches(const Rows& rows, void* result, Body body) {
  const int64_t batch = min(kMaxBatch, max<int64_t>(1, kBatchBytes / (rows.length * sizeof(T))));
  for (int64_t first = 0; first < rows.count; first += batch) {
    body(static_cast<const T*>(rows.data) + first * rows.pitch, static_cast<T*>(result) + first * rows.length,
         min(batch, rows.count - first));
  }
}

template <class T>
void softmax(const Rows& rows, void* result, bool logarithm) {
  const int64_t length = rows.length, pitch = rows.pitch;
  in_batches<T>(rows, result, [=](const T* from, T* to, int64_t count) {
    T largest[kMaxBatch], factor[kMaxBatch];
    for (int64_t i = 0; i < count; ++i)
      largest[i] = combine_row<Combination::Max, false>(from + i * pitch, length);
    for (int64_t i = 0; i < count; ++i) {
      const T* row = from + i * pitch;
      factor[i] = static_cast<T>(logarithm ? __builtin_log1p(sum_other_exponentials(row, length, largest[i]))
                                           : 1 / sum_exponentials(row, to + i * length, length, largest[i]));
    }
    for (int64_t i = 0; i < count; ++i) {
      const T shift = largest[i], scale = factor[i];
      if (logarithm) {
        transform(from + i * pitch, to + i * length, length,
                  [=](Vector<T> x) { return (x - shift) - scale; });
      } else {
        transform(to + i * length, to + i * length, length, [=](Vector<T> x) { return x * scale; });
      }
    }
  });
}

// Each lane has a softmax of its own, down the rows.
template <class T>
void softmax_down(void* data, int64_t length, int64_t width, bool logarithm) {
  T* const block = static_cast<T*>(data);
  for (T* top = block; top < block + width; top += kLanes<T>) {
    T* const end = top + length * width;
    Vector<T> largest = load(top), sum{}, ties = splat<T>(-1);
    for (T* x = top + width; x < end; x += width) largest = max(largest, load(x));
    for (T* x = top; x < end; x += width) {
      const auto shifted = load(x) - largest, term = shifted_exp(shifted);
      store(x, logarithm ? shifted : term);
      if (logarithm) {
        // As in sum_other_exponentials.
        sum += shifted == 0 ? Vector<T>{} : term;
        ties += shifted == 0 ? splat<T>(1) : Vector<T>{};
      } else {
        sum += term;
      }
    }
    const auto factor = logarithm ? log_of_one_plus(sum + ties) : 1 / sum;
    for (T* x = top; x < end; x += width) store(x, logarithm ? load(x) - factor : load(x) * factor);
  }
}

struct Moments {
  double sum = 0;
  double squares = 0;
};

// Of the distances from `center`.
template <class T>
SARDONYX_VECTOR_INLINE Moments moments(const T* from, int64_t length, T center) {
  constexpr int N = kLanes<T>;
  Moments total;
  for (int64_t start = 0; start < length; start += 2 * kPieceVectors * N) {
    const int64_t end = min(length, start + 2 * kPieceVectors * N);
    Vector<T> sums[4] = {}, squares[4] = {};
    const auto add = [&](int slot, Vector<T> x) {
      const auto distance = x - center;
      sums[slot] += distance;
      squares[slot] = fma(distance, distance, squares[slot]);
    };
    int64_t i = start;
    for (; i + 4 * N <= end; i += 4 * N) {
#pragma GCC unroll 4
      for (int slot = 0; slot < 4; ++slot) add(slot, load(from + i + slot * N));
    }
    for (; i + N <= end; i += N) add(0, load(from + i));
    if (i < end) add(1, load_rest(from + i, end - i, center));
    total.sum += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    total.squares += sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3]));
  }
  return total;
}

// The variance is taken about a first estimate of the mean, so nothing cancels, and the same pass finds what
// that estimate missed.
template <class T>
void normalize(const Rows& rows, void* result, bool center, double epsilon) {
  const int64_t length = rows.length, pitch = rows.pitch;
  const double share = 1.0 / static_cast<double>(length);
  in_batches<T>(rows, result, [=](const T* from, T* to, int64_t count) {
    T estimates[kMaxBatch], misses[kMaxBatch], scales[kMaxBatch];
    for (int64_t i = 0; i < count; ++i) {
      estimates[i] =
          center ? static_cast<T>(combine_row<Combination::Sum>(from + i * pitch, length) * share) : 0;
    }
    for (int64_t i = 0; i < count; ++i) {
      const Moments total = moments(from + i * pitch, length, estimates[i]);
      const double miss = center ? total.sum / static_cast<double>(length) : 0;
      misses[i] = static_cast<T>(miss);
      scales[i] = static_cast<T>(1 / __builtin_sqrt(max(total.squares * share - miss * miss, 0.0) + epsilon));
    }
    for (int64_t i = 0; i < count; ++i) {
      const T estimate = estimates[i], miss = misses[i], scale = scales[i];
      transform(from + i * pitch, to + i * length, length,
                [=](Vector<T> x) { return (x - estimate - miss) * scale; });
    }
  });
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(RowLoops, {{softmax<float>, softmax<double>},
                                 {normalize<float>, normalize<double>},
                                 {softmax_down<float>, softmax_down<double>}})
