// Two-dimensional copies: rows, fills, transposes and interleavings.
#include "targets/cpu/elementwise/isa/move.h"

#include "targets/cpu/machine/shuffles.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

// From here on the C library's copy, with its aligned and streaming stores, repays the call.
constexpr int64_t kLongRowBytes = 2048;

void copy_rows(const char* from, int64_t from_pitch, char* to, int64_t to_pitch, int64_t rows,
               int64_t bytes) {
  if (to_pitch == bytes && from_pitch == bytes) {
    bytes *= rows;
    rows = 1;
  }
  if (bytes < kLongRowBytes) return copy_pieces(from, from_pitch, to, to_pitch, rows, bytes);
  for (; rows > 0; --rows, from += from_pitch, to += to_pitch) __builtin_memcpy(to, from, bytes);
}

template <class T, int N>
void fill_rows(const T* from, int64_t from_pitch, T* to, int64_t to_pitch, int64_t rows, int64_t columns) {
  if constexpr (N > 2) {
    if (columns < N) return fill_rows<T, N / 2>(from, from_pitch, to, to_pitch, rows, columns);
  }
  for (; rows > 0; --rows, from += from_pitch, to += to_pitch) {
    const auto v = splat<T, N>(load_as<T>(from));
    for (int64_t i = 0; i < columns - N; i += N) store(to + i, v);
    store(to + columns - N, v);
  }
}

// to[i * to_pitch + j] = from[j * from_pitch + i], in blocks of 16 bytes along i by N along j. Blocks at the
// far edges overlap their neighbours.
template <class T, int N>
void transpose(const T* from, int64_t from_pitch, T* to, int64_t to_pitch, int64_t rows, int64_t columns) {
  constexpr int kPiece = kPieceLanes<T>;
  if constexpr (N > kPiece) {
    if (columns < N) return transpose<T, kPiece>(from, from_pitch, to, to_pitch, rows, columns);
  }
  for (int64_t row = 0; row < rows; row += kPiece) {
    const int64_t i = min(row, rows - kPiece);
    for (int64_t column = 0; column < columns; column += N) {
      const int64_t j = min(column, columns - N);
      Vector<T, N> v[kPiece];
      load_transposed<T, N>([&](int64_t k) { return from + (j + k) * from_pitch + i; }, v);
      SARDONYX_UNROLLED for (int k = 0; k < kPiece; ++k) store(to + (i + k) * to_pitch + j, v[k]);
    }
  }
}

template <int kFirst, int kStep, class V>
SARDONYX_VECTOR_INLINE V pick(V a, V b) {
  return shuffle<[](int i) { return kFirst + i * kStep; }>(a, b);
}

// As many as one shuffle reaches.
template <class T>
constexpr int kShuffled = sizeof(T) >= 4 ? kLanes<T> : kPieceLanes<T>;

// Four wider elements can be transposed.
template <class T>
constexpr int kMostPlanes = sizeof(T) < 4 ? 4 : 3;

// Lane i is lane source(i) of all the vectors, end to end. Only those of the first kNext vectors are set.
template <auto source, int kNext, class V, int kCount>
SARDONYX_VECTOR_INLINE V gather_lanes(const V (&vectors)[kCount]) {
  constexpr int N = kLanesOf<V>, kLast = kNext - 1;
  if constexpr (kLast == 1) {
    return shuffle<[](int i) { return source(i) < 2 * N ? source(i) : -1; }>(vectors[0], vectors[1]);
  } else {
    return shuffle<[](int i) { return source(i) / N == kLast ? N + source(i) % N : i; }>(
        gather_lanes<source, kLast>(vectors), vectors[kLast]);
  }
}

template <bool kInterleaves, int N, int kPlanes, int kVector>
constexpr int source_lane(int lane) {
  const int element = kVector * N + lane;
  return kInterleaves ? element % kPlanes * N + element / kPlanes : lane * kPlanes + kVector;
}

// Between a few planes and pixels with so many channels, such as colours. There are at least kShuffled
// pixels.
template <bool kInterleaves, class T, int... kPlane>
void shuffle_planes(const T* from, T* to, int64_t plane, int64_t pixels,
                    std::integer_sequence<int, kPlane...>) {
  constexpr int N = kShuffled<T>, kPlanes = sizeof...(kPlane);
  for (int64_t next = 0; next < pixels; next += N) {
    const int64_t i = min(next, pixels - N);
    const auto offset = [&](bool is_planar, int k) {
      return is_planar ? k * plane + i : kPlanes * i + k * N;
    };
    const Vector<T, N> vectors[] = {load_as<Vector<T, N>>(from + offset(kInterleaves, kPlane))...};
    (store(to + offset(!kInterleaves, kPlane),
           gather_lanes<source_lane<kInterleaves, N, kPlanes, kPlane>, kPlanes>(vectors)),
     ...);
  }
}

template <bool kInterleaves, class T>
void shuffle_planes(const T* from, T* to, int64_t plane, int64_t pixels, int64_t planes) {
  if (planes == 2)
    return shuffle_planes<kInterleaves>(from, to, plane, pixels, std::make_integer_sequence<int, 2>());
  if constexpr (kMostPlanes<T> == 4) {
    if (planes == 4)
      return shuffle_planes<kInterleaves>(from, to, plane, pixels, std::make_integer_sequence<int, 4>());
  }
  shuffle_planes<kInterleaves>(from, to, plane, pixels, std::make_integer_sequence<int, 3>());
}

template <class T>
void copy_line(const T* from, int64_t from_step, T* to, int64_t to_step, int64_t count) {
  int64_t i = 0;
  if constexpr (sizeof(T) == 4 || sizeof(T) == 8) {
    constexpr int N = kLanes<T>;
    if (to_step == 1 && from_step == 2) {
      for (; i + N < count; i += N) {
        store(to + i, pick<0, 2>(load(from + 2 * i), load(from + 2 * i + N)));
      }
      if (count > N) {
        // The last vector, read from one element earlier so as to end with the source.
        const T* last = from + 2 * (count - N) - 1;
        return store(to + count - N, pick<1, 2>(load(last), load(last + N)));
      }
    } else if (to_step == 1 && from_step == -1) {
      for (; i + N <= count; i += N) {
        const auto v = load(from - i - (N - 1));
        store(to + i, pick<N - 1, -1>(v, v));
      }
    }
  }
#pragma GCC unroll 4
  for (; i < count; ++i) store(to + i * to_step, load_as<T>(from + i * from_step));
}

template <class T>
void copy_block(const void* from_data, BlockStrides from_strides, void* to_data, BlockStrides to_strides,
                int64_t rows, int64_t columns) {
  if (rows <= 0 || columns <= 0) return;
  const T* from = static_cast<const T*>(from_data);
  T* to = static_cast<T*>(to_data);
  const auto swap_axes = [&] {
    from_strides = {from_strides.column, from_strides.row};
    to_strides = {to_strides.column, to_strides.row};
    const int64_t old_rows = rows;
    rows = columns;
    columns = old_rows;
  };
  if (columns == 1 || (rows > 1 && to_strides.column != 1 && to_strides.row == 1)) swap_axes();

  if (to_strides.column == 1 && columns > 1) {
    constexpr int64_t kWidth = sizeof(T);
    if (from_strides.column == 1) {
      return copy_rows(static_cast<const char*>(from_data), from_strides.row * kWidth,
                       static_cast<char*>(to_data), to_strides.row * kWidth, rows, columns * kWidth);
    }
    if constexpr (kWidth <= 8) {
      // Nearest upsampling interleaves a plane with itself.
      if (from_strides.row == 1 && columns <= kMostPlanes<T> && to_strides.row == columns &&
          rows >= kShuffled<T>)
        return shuffle_planes<true>(from, to, from_strides.column, rows, columns);
      if (from_strides.row == 1 && rows > 1 && rows <= kMostPlanes<T> && from_strides.column == rows &&
          columns >= kShuffled<T>)
        return shuffle_planes<false>(from, to, to_strides.row, columns, rows);
      if (from_strides.column == 0)
        return fill_rows<T, kLanes<T>>(from, from_strides.row, to, to_strides.row, rows, columns);
      if (from_strides.row == 1 && min(rows, columns) * kWidth >= 16) {
        constexpr int N = (kVectorBytes > 16 ? 32 : 16) / kWidth;
        return transpose<T, N>(from, from_strides.column, to, to_strides.row, rows, columns);
      }
    }
  }
  // Element by element, where a loop needs some length to pay for itself.
  if (columns < 8 && rows > columns) swap_axes();
  for (int64_t i = 0; i < rows; ++i) {
    copy_line(from + i * from_strides.row, from_strides.column, to + i * to_strides.row, to_strides.column,
              columns);
  }
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(MoveLoops, {{copy_block<uint8_t>, copy_block<uint16_t>, copy_block<uint32_t>,
                                   copy_block<uint64_t>, copy_block<WideElement>}})
