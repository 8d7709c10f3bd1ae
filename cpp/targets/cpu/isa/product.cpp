// Cuts a product into register tiles.
#include "targets/cpu/isa/product.h"

#include "targets/cpu/isa/product_tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

// Tiles of one shape, one below the other.
struct Stack {
  int64_t row;
  int64_t column;
  int64_t columns;
  int64_t tiles;
  const char* b;
  Prefetcher prefetcher;
};

// A tile whose last vector is not whole goes through a buffer, so that nothing beyond it is touched.
template <class T>
[[gnu::noinline]] void read_ragged(const Product& product, const Stack& stack, int rows, T* tile, int pitch) {
  for (int r = 0; r < rows; ++r) {
    const auto* from =
        reinterpret_cast<const T*>(static_cast<const char*>(product.c) + (stack.row + r) * product.c_pitch);
    for (int64_t j = 0; j < stack.columns; j += kLanes<T>) {
      store(tile + r * pitch + j,
            load_first(from + stack.column + j, min<int64_t>(kLanes<T>, stack.columns - j)));
    }
  }
}

template <class T>
[[gnu::noinline]] void write_ragged(const Product& product, const Stack& stack, int rows, const T* tile,
                                    int pitch) {
  for (int r = 0; r < rows; ++r) {
    auto* to = reinterpret_cast<T*>(static_cast<char*>(product.c) + (stack.row + r) * product.c_pitch);
    for (int64_t j = 0; j < stack.columns; j += kLanes<T>) {
      const int64_t count = min<int64_t>(kLanes<T>, stack.columns - j);
      Vector<T> sum = load(tile + r * pitch + j);
      if constexpr (std::is_same_v<T, float>) {
        sum = finished(sum, product.finish, stack.row + r, stack.column + j, count);
      }
      store_first(to + stack.column + j, sum, count);
    }
  }
}

template <int kBytes>
[[gnu::noinline]] void prefetch_tile(const Footprint& footprint, const Stack& stack, int rows) {
  asm volatile("");  // or GCC finds that the function has no effect, and drops the call
  prefetch_rows<kBytes>(footprint, stack.row, stack.column, rows);
}

[[gnu::noinline]] bool are_all_equal(const std::byte* const* starts, int count) {
  while (--count > 0 && starts[count] == starts[0]) continue;
  return count == 0;
}

template <class Math, int kRows, int kVectors, int kPanels = 1>
[[gnu::noinline]] void run_stack(const Product& product, Stack& stack) {
  using Tile = ProductTile<Math, kRows, kVectors, kPanels>;
  using T = typename Math::Element;
  constexpr int kColumns = Tile::kAcross * kLanes<T>;
  constexpr int kRowBytes = kColumns * sizeof(T);
  alignas(kVectorBytes) T buffer[kRows * kColumns];
  const bool ragged = stack.columns < kColumns;
  Prefetcher prefetcher = stack.prefetcher;

  for (int64_t tiles = stack.tiles; tiles > 0; --tiles, stack.row += kRows) {
    char* const c = static_cast<char*>(product.c) + stack.row * product.c_pitch + stack.column * sizeof(T);
    if (product.footprint.count > 0) prefetch_tile<kRowBytes>(product.footprint, stack, kRows);
    Tile tile;
    tile.kept = static_cast<char*>(product.widened);
    if (product.accumulates) {
      if (ragged) read_ragged(product, stack, kRows, buffer, kColumns);
      tile.read(ragged ? reinterpret_cast<char*>(buffer) : c, ragged ? kRowBytes : product.c_pitch);
    } else {
      tile.clear();
    }

    const char* b = stack.b;
    int64_t segment = 0;
    do {
      const T* ends[kRows];
      if (product.table) {
        const std::byte* const* starts = product.table + segment * product.table_pitch + stack.row;
        if (!Math::kKeepsWeights && starts[0] == product.skipped && are_all_equal(starts, kRows)) {
          b += product.depth * product.b_pitch;
          continue;
        }
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
          ends[r] = reinterpret_cast<const T*>(starts[r] + product.table_offset) + product.depth;
        }
      } else {
        const char* start = static_cast<const char*>(product.a) + stack.row * product.a_pitch;
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r, start += product.a_pitch) {
          ends[r] = reinterpret_cast<const T*>(start) + product.depth;
        }
      }
      tile.add_segment(ends, product.depth, b, product.b_pitch, product.panel_pitch, prefetcher);
    } while (++segment < product.segments);

    if (ragged) {
      tile.write(reinterpret_cast<char*>(buffer), kRowBytes);
      write_ragged(product, stack, kRows, buffer, kColumns);
      continue;
    }
    if constexpr (std::is_same_v<T, float>) tile.finish(product.finish, stack.row, stack.column);
    tile.write(c, product.c_pitch);
  }
  stack.prefetcher = prefetcher;
}

template <class Math, int kVectors, int kRows = tile_rows<Math>(kVectors)>
SARDONYX_VECTOR_INLINE void run_stack_of_height(const Product& product, Stack& stack, int64_t height,
                                                int64_t tiles) {
  if (height == kRows) {
    stack.tiles = tiles;
    if (tiles > 0) run_stack<Math, kRows, kVectors>(product, stack);
  } else if constexpr (kRows > 1) {
    run_stack_of_height<Math, kVectors, kRows - 1>(product, stack, height, tiles);
  }
}

template <class Math, int kVectors = Math::kMaxVectors>
SARDONYX_VECTOR_INLINE void run_panel(const Product& product, Stack& stack) {
  if constexpr (kVectors > 1) {
    if (stack.columns <= (kVectors - 1) * kLanes<typename Math::Element>) {
      return run_panel<Math, kVectors - 1>(product, stack);
    }
  }
  constexpr int kHeight = tile_rows<Math>(kVectors);
  const int64_t rows = product.rows - stack.row, tiles = (rows + kHeight - 1) / kHeight;
  if (product.upcoming_bytes > 0) {
    // In floating point, where division is several times quicker.
    const auto steps = static_cast<float>(tiles * product.segments * product.depth + 1);
    const float step = static_cast<float>(product.upcoming_bytes) * min(Math::kUnroll, 2) / steps;
    stack.prefetcher.step = min<int64_t>(static_cast<int64_t>(step) + 1, kCacheLine);
  }
  // A low tile has too few sums to hide their latency, so the last two tiles share their rows evenly.
  const int64_t whole = rows % kHeight == 0 ? tiles : max<int64_t>(tiles - 2, 0);
  run_stack_of_height<Math, kVectors>(product, stack, kHeight, whole);
  for (int64_t left = tiles - whole; left > 0; --left) {
    run_stack_of_height<Math, kVectors>(product, stack, (product.rows - stack.row) >> (left - 1), 1);
  }
}

// One or two rows by several panels at once. Returns how many panels it did.
template <class Math, int kRows, int kVectors = Math::kMaxVectors>
int64_t run_flat(const Product& product) {
  if constexpr (kVectors < 2) {
    return 0;
  } else {
    if (product.panel_vectors != kVectors) return run_flat<Math, kRows, kVectors - 1>(product);
    constexpr int kPanels = 4 / kRows;
    constexpr int64_t kColumns = kPanels * kVectors * kLanes<typename Math::Element>;
    int64_t panel = 0;
    for (int64_t column = 0; column + kColumns <= product.columns; column += kColumns, panel += kPanels) {
      Stack stack{0, column, kColumns, 1, static_cast<const char*>(product.b) + panel * product.panel_pitch};
      run_stack<Math, kRows, kVectors, kPanels>(product, stack);
    }
    return panel;
  }
}

// The first tile's arithmetic hides the stores, which as a pass of their own cost a twentieth of the time.
template <class Math, int kVectors = Math::kMaxVectors>
void widen_and_multiply(Product product) {
  if constexpr (kVectors > 1) {
    if (product.panel_vectors < kVectors) return widen_and_multiply<Math, kVectors - 1>(product);
  }
  const auto* b = static_cast<const char*>(product.b);
  Stack stack{0, 0, product.columns, 1, b, {b, 0}};
  run_stack<KeepingWeights<Math>, tile_rows<Math>(kVectors), kVectors>(product, stack);
  product.b_pitch = kVectors * kVectorBytes;
  stack.b = static_cast<const char*>(product.widened);
  stack.prefetcher.next = static_cast<const char*>(product.upcoming);
  run_panel<PlainMath<float>>(product, stack);
}

template <class Math>
void multiply(const Product& product) {
  if constexpr (!std::is_same_v<typename Math::Weight, typename Math::Element>) {
    if (product.widened) return widen_and_multiply<Math>(product);
  }
  int64_t panel = product.rows == 1 ? run_flat<Math, 1>(product) : 0;
  if (product.rows == 2) panel = run_flat<Math, 2>(product);
  const int64_t width = product.panel_vectors * kLanes<typename Math::Element>;
  for (int64_t column = panel * width; column < product.columns; column += width, ++panel) {
    const int64_t offset = panel * product.panel_pitch;
    const char* b = static_cast<const char*>(product.b) + offset;
    const char* upcoming = product.upcoming ? static_cast<const char*>(product.upcoming) + offset : b;
    Stack stack{0, column, min(width, product.columns - column), 0, b, {upcoming, 0}};
    run_panel<Math>(product, stack);
  }
}

// The rows and columns past the product's last repeat it, and are dropped.
template <class T, int kRows, int kColumns>
void dot_tiles(const Product& product) {
  const auto line = [](const void* first, int64_t pitch, int64_t index, int64_t count) {
    return reinterpret_cast<const T*>(static_cast<const char*>(first) + min(index, count - 1) * pitch);
  };
  for (int64_t column = 0; column < product.columns; column += kColumns) {
    for (int64_t row = 0; row < product.rows; row += kRows) {
      const T* a[kRows];
      const T* b[kColumns];
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) a[r] =
          line(product.a, product.a_pitch, row + r, product.rows);
      SARDONYX_UNROLLED for (int c = 0; c < kColumns; ++c) b[c] =
          line(product.b, product.panel_pitch, column + c, product.columns);
      ProductTile<PlainMath<T>, kRows, kColumns> tile;
      tile.clear();
      const auto add = [&](auto load_from) __attribute__((always_inline)) {
        Vector<T> rows[kRows];
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) rows[r] = load_from(a[r]);
        SARDONYX_UNROLLED for (int c = 0; c < kColumns; ++c) {
          const Vector<T> weights = load_from(b[c]);
          SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) tile.sums[r][c] =
              fma(rows[r], weights, tile.sums[r][c]);
        }
      };
      int64_t k = 0;
      for (; k + kLanes<T> <= product.depth; k += kLanes<T>)
        add([&](const T* from) { return load(from + k); });
      if (k < product.depth) add([&](const T* from) { return load_first(from + k, product.depth - k); });

      Vector<T> lanes[kRows][kColumns];
      tile.write(reinterpret_cast<char*>(lanes), sizeof lanes[0]);
      T sums[kRows][kColumns + kLanes<T>] = {};
      for (int r = 0; r < kRows; ++r) {
        for (int c = 0; c < kColumns; ++c) sums[r][c] = sum_lanes(lanes[r][c]);
      }
      write_ragged(product, {row, column, min<int64_t>(kColumns, product.columns - column)},
                   static_cast<int>(min<int64_t>(kRows, product.rows - row)), sums[0], kColumns + kLanes<T>);
    }
  }
}

template <class T>
void dots(const Product& product) {
  if (product.columns == 1) return dot_tiles<T, 6, 1>(product);
  if (product.rows == 1) return dot_tiles<T, 1, 8>(product);
  dot_tiles<T, 2, 4>(product);
}

template <class Math, bool kAvailable = true>
constexpr ProductLoop loop_for() {
  ProductLoop loop{nullptr, nullptr, kLanes<typename Math::Element>, Math::kMaxVectors};
  if constexpr (kAvailable) loop.multiply = multiply<Math>;
  if constexpr (std::is_floating_point_v<typename Math::Weight>) loop.dots = dots<typename Math::Weight>;
  return loop;
}

int64_t saturate(int64_t rounds) {
  constexpr int kSums = 12;
  static const float kInputs[kSums * kLanes<float>] = {};
  const float* volatile unknown = kInputs;
  ProductTile<PlainMath<float>, kSums, 1> tile;
  tile.read(reinterpret_cast<const char*>(unknown), kVectorBytes);
  const Floats factor = load(unknown);
  for (int64_t round = 0; round < rounds; ++round) {
    // Without FMA the product must change with the sum, or it would be hoisted.
    SARDONYX_UNROLLED for (int i = 0; i < kSums; ++i) {
      if constexpr (kHasFma) {
        multiply_add(tile.sums[i][0], factor, factor);
      } else {
        tile.sums[i][0] = tile.sums[i][0] * factor + factor;
      }
    }
  }
  char results[kSums * kVectorBytes];
  tile.write(results, kVectorBytes);
  asm volatile("" : : "r"(results) : "memory");
  return rounds * kSums * kLanes<float> * 2;
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(ProductLoops,
                      {{loop_for<PlainMath<float>>(), loop_for<PlainMath<double>>(),
                        loop_for<PlainMath<uint32_t>>(), loop_for<PlainMath<uint64_t>>(),
                        loop_for<PairMath>(), loop_for<BFloat16Math, kWidensInRegisters>(),
                        loop_for<Float16Math, kWidensInRegisters>(), loop_for<QuadMath, kMultipliesBytes>()},
                       saturate})
