// Makes a microkernel of an arithmetic: cuts a product into register tiles.
#pragma once

#include "targets/cpu/gemm/isa/tile.h"

// At global scope, at the end of a microkernel's file: defines what the table's row for `Name` finds.
#define SARDONYX_EXPORT_MICROKERNEL(Name, Math)         \
  namespace sardonyx::cpu {                             \
  struct Name; /* NOLINT(bugprone-macro-parentheses) */ \
  }                                                     \
  SARDONYX_EXPORT_LOOPS(LoopsOf<Name>, {loops_for<Math>()})

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

// Calls function.operator()<value>(), for a value from 1 to kMost.
template <int kMost, class Function>
SARDONYX_VECTOR_INLINE void with_constant(int64_t value, const Function& function) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, function);
  }
  function.template operator()<kMost>();
}

// Tiles of one shape, one below the other.
struct Stack {
  int64_t row;
  int64_t column;
  int64_t columns;
  int64_t tiles;
  const char* b;
  Prefetcher prefetcher;
};

// Without masks, a tile that is not whole goes through a buffer, so that nothing beyond it is touched.
template <class T>
[[gnu::noinline]] void read_ragged(const GemmCall& call, const Stack& stack, int rows, T* tile, int pitch) {
  for (int r = 0; r < rows; ++r) {
    const auto* from =
        reinterpret_cast<const T*>(static_cast<const char*>(call.c) + (stack.row + r) * call.c_pitch);
    for (int64_t j = 0; j < stack.columns; j += kLanes<T>) {
      store(tile + r * pitch + j,
            load_first(from + stack.column + j, min<int64_t>(kLanes<T>, stack.columns - j)));
    }
  }
}

template <class T>
[[gnu::noinline]] void write_ragged(const GemmCall& call, const Stack& stack, int rows, T* tile, int pitch) {
  const int64_t row = stack.row, end = stack.column + stack.columns, c_pitch = call.c_pitch;
  char* const c = static_cast<char*>(call.c) + row * c_pitch;
  for (int64_t column = stack.column; column < end; column += kLanes<T>, tile += kLanes<T>) {
    const int64_t count = min<int64_t>(kLanes<T>, end - column);
    if constexpr (std::is_same_v<T, float>) {
      if (call.epilogue.addend_count > 0 || call.epilogue.clamps) {
        for (int r = 0; r < rows; ++r)
          store(tile + r * pitch, finished(load(tile + r * pitch), call.epilogue, row + r, column, count));
      }
    }
    copy_pieces(reinterpret_cast<char*>(tile), pitch * sizeof(T), c + column * sizeof(T), c_pitch, rows,
                count * sizeof(T));
  }
}

template <int kColumns>
[[gnu::noinline]] void prefetch_tile(const Footprint& footprint, const Stack& stack, int rows) {
  asm volatile("");  // or GCC finds that the function has no effect, and drops the call
  prefetch_rows<kColumns>(footprint, stack.row, stack.column, rows);
}

[[gnu::noinline]] inline bool are_all_equal(const std::byte* const* starts, int count) {
  while (--count > 0 && starts[count] == starts[0]) continue;
  return count == 0;
}

// The stack's tiles in one of the call's products.
template <class Math, int kRows, int kVectors, int kPanels>
SARDONYX_VECTOR_INLINE void run_tiles(const GemmCall& call, Stack& stack, int64_t product,
                                      Prefetcher& prefetcher) {
  using Tile = RegisterTile<Math, kRows, kVectors, kPanels>;
  using T = typename Math::Element;
  constexpr int kColumns = Tile::kAcross * kLanes<T>;
  constexpr int kRowBytes = kColumns * sizeof(T);
  alignas(kVectorBytes) T buffer[kRows * kColumns];
  // A tile that keeps its weights is as wide as the panel, and so may lack more than its last vector.
  constexpr bool kMasks = kHasMasks && !Math::kKeepsWeights;
  const bool ragged = !kMasks && stack.columns < kColumns;
  const int64_t last = kLanes<T> - (kMasks ? kColumns - stack.columns : 0);
  const char* a = static_cast<const char*>(call.a) + product * call.a_step + stack.row * call.a_pitch;
  const char* const panel = stack.b + product * call.b_step;
  char* c = static_cast<char*>(call.c) + product * call.c_step + stack.row * call.c_pitch +
            stack.column * sizeof(T);

  for (int64_t tiles = stack.tiles; tiles > 0; --tiles, stack.row += kRows, c += kRows * call.c_pitch) {
    if (call.footprint.count > 0) prefetch_tile<kColumns>(call.footprint, stack, kRows);
    Tile tile;
    tile.kept = static_cast<char*>(call.widened);
    if (call.accumulates) {
      if (ragged) read_ragged(call, stack, kRows, buffer, kColumns);
      tile.read(ragged ? reinterpret_cast<char*>(buffer) : c, ragged ? kRowBytes : call.c_pitch, last);
    } else {
      tile.clear();
    }

    const char* b = panel;
    int64_t segment = 0;
    do {
      const T* ends[kRows];
      if (call.table) {
        const std::byte* const* starts = call.table + segment * call.table_pitch + stack.row;
        if (!Math::kKeepsWeights && starts[0] == call.skipped && are_all_equal(starts, kRows)) {
          b += call.depth * call.b_pitch;
          continue;
        }
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
          ends[r] = reinterpret_cast<const T*>(starts[r] + call.table_offset) + call.depth;
        }
      } else {
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r, a += call.a_pitch) {
          ends[r] = reinterpret_cast<const T*>(a) + call.depth;
        }
      }
      tile.add_segment(ends, call.depth, b, call.b_pitch, call.panel_pitch, prefetcher);
    } while (++segment < call.segments);

    if (ragged) {
      tile.write(reinterpret_cast<char*>(buffer), kRowBytes);
      write_ragged(call, stack, kRows, buffer, kColumns);
      continue;
    }
    if constexpr (std::is_same_v<T, float>) tile.apply(call.epilogue, stack.row, stack.column, last);
    tile.write(c, call.c_pitch, last);
  }
}

template <class Math, int kRows, int kVectors, int kPanels = 1>
[[gnu::noinline]] void run_stack(const GemmCall& call, Stack& stack) {
  const int64_t row = stack.row;
  const Prefetcher first = stack.prefetcher;
  for (int64_t product = 0; product < call.products; ++product) {
    const int64_t offset = call.upcoming_offsets ? call.upcoming_offsets[product] : 0;
    Prefetcher prefetcher{first.next + offset, first.step};
    stack.row = row;
    run_tiles<Math, kRows, kVectors, kPanels>(call, stack, product, prefetcher);
    stack.prefetcher.next = prefetcher.next - offset;
  }
}

template <class Math, int kVectors>
SARDONYX_VECTOR_INLINE void run_stack_of_height(const GemmCall& call, Stack& stack, int64_t height,
                                                int64_t tiles) {
  stack.tiles = tiles;
  if (tiles > 0)
    with_constant<tile_rows<Math>(kVectors)>(
        height, [&]<int kRows>() { run_stack<Math, kRows, kVectors>(call, stack); });
}

template <class Math, int kVectors = Math::kMaxVectors>
SARDONYX_VECTOR_INLINE void run_panel(const GemmCall& call, Stack& stack) {
  if constexpr (kVectors > 1) {
    if (stack.columns <= (kVectors - 1) * kLanes<typename Math::Element>) {
      return run_panel<Math, kVectors - 1>(call, stack);
    }
  }
  constexpr int kHeight = tile_rows<Math>(kVectors);
  const int64_t rows = call.rows - stack.row, tiles = (rows + kHeight - 1) / kHeight;
  if (rows <= 0) return;
  if (call.upcoming_bytes > 0) {
    // In floating point, where division is several times quicker.
    const auto steps = static_cast<float>(tiles * call.segments * call.depth + 1);
    const float step = static_cast<float>(call.upcoming_bytes) * min(Math::kUnroll, 2) / steps;
    stack.prefetcher.step = min<int64_t>(static_cast<int64_t>(step) + 1, kCacheLine);
  }
  // A low tile has too few sums to hide their latency, so heights differ by one at most.
  int64_t height = kHeight;
  while (tiles * (height - 1) >= rows) --height;
  const int64_t low = tiles * height - rows;
  run_stack_of_height<Math, kVectors>(call, stack, height, tiles - low);
  run_stack_of_height<Math, kVectors>(call, stack, height - 1, low);
}

// One or two rows by several panels at once. Returns how many panels it did.
template <class Math, int kRows, int kVectors = Math::kMaxVectors>
int64_t run_flat(const GemmCall& call) {
  if constexpr (kVectors < 2) {
    return 0;
  } else {
    if (call.panel_vectors != kVectors) return run_flat<Math, kRows, kVectors - 1>(call);
    constexpr int kPanels = 4 / kRows;
    constexpr int64_t kColumns = kPanels * kVectors * kLanes<typename Math::Element>;
    int64_t panel = 0;
    for (int64_t column = 0; column + kColumns <= call.columns; column += kColumns, panel += kPanels) {
      Stack stack{0, column, kColumns, 1, static_cast<const char*>(call.b) + panel * call.panel_pitch};
      run_stack<Math, kRows, kVectors, kPanels>(call, stack);
    }
    return panel;
  }
}

// The first tile's arithmetic hides the stores, which as a pass of their own cost a twentieth of the time.
template <class Math, int kVectors = Math::kMaxVectors>
void widen_and_multiply(GemmCall call) {
  if constexpr (kVectors > 1) {
    if (call.panel_vectors < kVectors) return widen_and_multiply<Math, kVectors - 1>(call);
  }
  const auto* b = static_cast<const char*>(call.b);
  Stack stack{0, 0, call.columns, 1, b, {b, 0}};
  run_stack<KeepingWeights<Math>, tile_rows<Math>(kVectors), kVectors>(call, stack);
  call.b_pitch = kVectors * kVectorBytes;
  stack.b = static_cast<const char*>(call.widened);
  stack.prefetcher.next = static_cast<const char*>(call.upcoming);
  run_panel<PlainMath<float>>(call, stack);
}

template <class Math>
void multiply(const GemmCall& call) {
  if constexpr (std::is_base_of_v<BFloat16Math, Math>) {
    if (call.widened) return widen_and_multiply<Math>(call);
  }
  int64_t panel = call.rows == 1 ? run_flat<Math, 1>(call) : 0;
  if (call.rows == 2) panel = run_flat<Math, 2>(call);
  const int64_t width = call.panel_vectors * kLanes<typename Math::Element>;
  for (int64_t column = panel * width; column < call.columns; column += width, ++panel) {
    const int64_t offset = panel * call.panel_pitch;
    const char* b = static_cast<const char*>(call.b) + offset;
    const char* upcoming = call.upcoming ? static_cast<const char*>(call.upcoming) + offset : b;
    Stack stack{0, column, min(width, call.columns - column), 0, b, {upcoming, 0}};
    run_panel<Math>(call, stack);
  }
}

// The rows and columns past the product's last repeat it, and are dropped.
template <class Math, int kRows, int kColumns>
void dot_tiles(const GemmCall& call) {
  using T = typename Math::Element;
  for (int64_t column = 0; column < call.columns; column += kColumns) {
    for (int64_t row = 0; row < call.rows; row += kRows) {
      RegisterTile<Math, kRows, kColumns> tile;
      tile.clear();
      for (int64_t segment = 0; segment < call.segments; ++segment) {
        const T* a[kRows];
        const T* b[kColumns];
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) a[r] =
            static_cast<const T*>(start_of(call, segment, min(row + r, call.rows - 1)));
        SARDONYX_UNROLLED for (int c = 0; c < kColumns; ++c) b[c] =
            reinterpret_cast<const T*>(static_cast<const char*>(call.b) +
                                       min(column + c, call.columns - 1) * call.panel_pitch) +
            segment * call.depth;
        const auto add = [&](auto load_from) __attribute__((always_inline)) {
          Vector<T> weights[kColumns];
          SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
            const Vector<T> elements = load_from(a[r]);
            SARDONYX_UNROLLED for (int c = 0; c < kColumns; ++c) {
              if (r == 0) weights[c] = load_from(b[c]);
              Math::add_product(tile.sums[r][c], elements, weights[c]);
            }
          }
        };
        int64_t k = 0;
        for (; k + kLanes<T> <= call.depth; k += kLanes<T>)
          add([&](const T* from) { return load(from + k); });
        if (k < call.depth) add([&](const T* from) { return load_first(from + k, call.depth - k); });
      }

      Vector<T> lanes[kRows][kColumns];
      tile.write(reinterpret_cast<char*>(lanes), sizeof lanes[0]);
      T sums[kRows][kColumns + kLanes<T>] = {};
      for (int r = 0; r < kRows; ++r) {
        for (int c = 0; c < kColumns; ++c) sums[r][c] = sum_lanes(lanes[r][c]);
      }
      write_ragged(call, {row, column, min<int64_t>(kColumns, call.columns - column)},
                   static_cast<int>(min<int64_t>(kRows, call.rows - row)), sums[0], kColumns + kLanes<T>);
    }
  }
}

template <class Math>
void dots(const GemmCall& call) {
  if (call.columns == 1) return dot_tiles<Math, 6, 1>(call);
  if (call.rows == 1) return dot_tiles<Math, 1, 8>(call);
  if (call.columns <= 3) return dot_tiles<Math, 4, 3>(call);
  dot_tiles<Math, 2, 4>(call);
}

template <class Math>
constexpr MicrokernelLoops loops_for() {
  MicrokernelLoops loops{.lanes = kLanes<typename Math::Element>, .max_panel_vectors = Math::kMaxVectors};
  if constexpr (Math::kAvailable) loops.multiply = multiply<Math>;
  if constexpr (Math::kAvailable && std::is_same_v<typename Math::Weight, typename Math::Element>)
    loops.dots = dots<Math>;
  return loops;
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
