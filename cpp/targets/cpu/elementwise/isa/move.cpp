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

// Each of at least a vector of elements twice over, as nearest upsampling wants them.
template <class T>
void double_each(const T* from, T* to, int64_t count) {
  constexpr int N = kLanes<T>;
  for (int64_t next = 0; next < count; next += N) {
    const int64_t i = min(next, count - N);
    const auto v = load(from + i);
    store(to + 2 * i, shuffle<[](int k) { return k / 2; }>(v, v));
    store(to + 2 * i + N, shuffle<[](int k) { return (k + N) / 2; }>(v, v));
  }
}

// Three planes of at least a vector each, as the channels of pixels. Three is prime to the count of lanes, so
// one shuffle of a plane puts each element in its final lane, whichever vector that is in.
template <class T, int... kLane>
void interleave_three(const T* from, int64_t plane, T* to, int64_t count,
                      std::integer_sequence<int, kLane...>) {
  constexpr int N = sizeof...(kLane),
                kThird = N % 3 == 1 ? (2 * N + 1) / 3 : (N + 1) / 3;  // 3 * kThird % N is 1
  for (int64_t next = 0; next < count; next += N) {
    const int64_t i = min(next, count - N);
    const auto placed = [&]<int kPlane>() {
      const auto v = load_as<Vector<T, N>>(from + kPlane * plane + i);
      return __builtin_shufflevector(v, v, ((kLane + N - kPlane) * kThird % N)...);
    };
    const auto a = placed.template operator()<0>(), b = placed.template operator()<1>(),
               c = placed.template operator()<2>();
    const auto write = [&]<int kFirst>() {
      const auto two = __builtin_shufflevector(a, b, (kLane + ((kFirst + kLane) % 3 == 1) * N)...);
      store(to + 3 * i + kFirst,
            __builtin_shufflevector(two, c, (kLane + ((kFirst + kLane) % 3 == 2) * N)...));
    };
    write.template operator()<0>();
    write.template operator()<N>();
    write.template operator()<2 * N>();
  }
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
      if (from_strides.column == 0) {
        if (columns == 2 && from_strides.row == 1 && to_strides.row == 2 && rows >= kLanes<T>) {
          return double_each(from, to, rows);
        }
        return fill_rows<T, kLanes<T>>(from, from_strides.row, to, to_strides.row, rows, columns);
      }
      constexpr int kPixels = kWidth == 4 ? kLanes<T> : kPieceLanes<T>;  // that one shuffle reaches
      if (columns == 3 && from_strides.row == 1 && to_strides.row == 3 && rows >= kPixels)
        return interleave_three(from, from_strides.column, to, rows,
                                std::make_integer_sequence<int, kPixels>());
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
