#include "targets/cpu/matmul/paired.h"

#include <atomic>
#include <cmath>

#include "targets/cpu/isa/paired_product.h"
#include "targets/cpu/matmul/balance.h"

namespace sardonyx::cpu {
namespace {

// With less, scaling the factors costs what pairing saves.
constexpr int64_t kFewestRows = 96, kFewestColumns = 256, kShortestDepth = 256;
// A scaled piece of B stays in L1 while the rows pass through.
constexpr int64_t kPieceDepth = 224;
// A piece of a block's rows stays in L2 for a span of panels, and the whole block in the last cache.
constexpr int64_t kBlockRows = 256, kLowestBlock = 32, kBlockBytes = 4 << 20;
constexpr int64_t kSpanPanels = 8;
// Scaling a row of A costs about so many times as much as scaling a column of B.
constexpr double kRowCost = 2.8;
constexpr int64_t kTasksPerThread = 16;

class PairedBlocking {
 public:
  PairedBlocking(const Multiplication& shape, const FactorTypes& types, const RowSource& a, const Panels& b,
                 const Output& output, int threads)
      : shape_(shape),
        a_(a),
        b_(b),
        balance_(*b.balance),
        output_(output),
        loops_(loops<PairedLoops>(types.isa)),
        multiply_(types.packed == DType::Float32    ? loops_.float32
                  : types.packed == DType::BFloat16 ? loops_.bfloat16
                                                    : loops_.float16),
        depth_(shape.segments * shape.depth),
        piece_depth_(round_up(divide_up(depth_, divide_up(depth_, kPieceDepth)), 2 * kPairedChunk)) {
    const int64_t most_rows = std::clamp<int64_t>(kBlockBytes / (depth_ * kBytes), kLowestBlock, kBlockRows);
    // Each thread scales its own rows and its own columns.
    const double aspect = static_cast<double>(shape.rows) / static_cast<double>(shape.columns);
    const int64_t cheapest = std::min<int64_t>(std::llround(std::sqrt(kRowCost * threads * aspect)), threads);
    row_blocks_ = std::max(divide_up(shape.rows, most_rows), std::min(cheapest, shape.rows / kLowestBlock));
    if (row_blocks_ > threads) row_blocks_ = round_up(row_blocks_, threads);
    block_rows_ = round_up(divide_up(shape.rows, row_blocks_), kPairedRows);
    row_blocks_ = divide_up(shape.rows, block_rows_);

    const int64_t wanted =
        threads == 1 ? 1 : divide_up(kTasksPerThread * threads, shape.batches * row_blocks_);
    task_panels_ = std::max<int64_t>(divide_up(b.count, wanted), 2);
    column_blocks_ = divide_up(b.count, task_panels_);
    span_ = divide_up(task_panels_, divide_up(task_panels_, kSpanPanels));
  }

  bool run(Stream& stream) const {
    const int64_t parts[] = {sizeof(int64_t),
                             kRowMultiple * a_.scratch_per_row(),
                             2 * block_rows_ * kBytes,
                             block_rows_ * round_up(depth_, piece_depth_) * kBytes,
                             block_rows_ * span_ * kPairedColumns * kBytes,
                             output_.is_direct() ? 0 : block_rows_ * span_ * kPairedColumns * kBytes,
                             piece_depth_ * kPairedColumns * kBytes};
    int64_t starts[std::size(parts) + 1] = {};
    for (size_t i = 0; i < std::size(parts); ++i) starts[i + 1] = starts[i] + round_up(parts[i], kAlignment);
    const Scratch scratch = stream.thread_scratch(starts[std::size(parts)]);
    for (int thread = 0; thread < stream.pool().threads(); ++thread) *scratch.of<int64_t>(thread) = -1;

    std::atomic<bool> failed = false;
    stream.pool().run(shape_.batches * row_blocks_ * column_blocks_, [&](int64_t task, int thread) {
      std::byte* const base = scratch.of(thread);
      const auto floats = [&](int part) { return reinterpret_cast<float*>(base + starts[part]); };
      const Workspace work{scratch.of<int64_t>(thread),
                           base + starts[1],
                           floats(2),
                           floats(2) + block_rows_,
                           floats(3),
                           floats(4),
                           floats(5),
                           floats(6)};
      if (!failed.load(std::memory_order_relaxed) && !run_task(task, work)) failed = true;
    });
    return !failed;
  }

 private:
  static constexpr int64_t kBytes = sizeof(float);

  struct Workspace {
    int64_t* block;  // whose rows are scaled
    std::byte* fetched;
    float* surpluses;
    float* units;
    float* rows;
    float* sums;
    float* results;  // for an epilogue that the tiles do not finish
    float* piece;
  };

  // A few rows at a time, so that those which the source copies stay in the cache.
  bool scale_block(int64_t batch, int64_t first, int64_t rows, const Workspace& work) const {
    for (int64_t row = 0; row < rows; row += kRowMultiple) {
      Product source{
          .rows = std::min(kRowMultiple, rows - row), .depth = shape_.depth, .segments = shape_.segments};
      a_.fetch(batch, first + row, source.rows, work.fetched, source);
      const ScaledRows scaled{work.rows + row * piece_depth_, work.surpluses + row, work.units + row,
                              piece_depth_, block_rows_ * piece_depth_};
      if (!loops_.scale_rows(source, balance_.depth_units.data(), scaled)) return false;
    }
    return true;
  }

  bool run_task(int64_t task, const Workspace& work) const {
    const int64_t block = task / column_blocks_, batch = block / row_blocks_;
    const int64_t first = block % row_blocks_ * block_rows_,
                  rows = std::min(block_rows_, shape_.rows - first);
    if (*work.block != block && !scale_block(batch, first, rows, work)) return false;
    *work.block = block;
    const int64_t begin = task % column_blocks_ * task_panels_,
                  end = std::min(begin + task_panels_, b_.count);
    for (int64_t panel = begin; panel < end; panel += span_)
      run_span(batch * shape_.rows + first, rows, panel, std::min(span_, end - panel), work);
    return true;
  }

  void run_span(int64_t row, int64_t rows, int64_t first_panel, int64_t panels, const Workspace& work) const {
    const int64_t leading = panels * kPairedColumns, first_column = first_panel * kPairedColumns;
    const auto weights_at = [&](int64_t panel, int64_t step) {
      return b_.at(0, (first_panel + panel) % b_.count) + step * b_.step_bytes;
    };
    for (int64_t step = 0; step < depth_; step += piece_depth_) {
      const bool last = step + piece_depth_ >= depth_;
      for (int64_t panel = 0; panel < panels; ++panel) {
        const int64_t column = first_column + panel * kPairedColumns;
        const std::byte* const next = panel + 1 < panels ? weights_at(panel + 1, step)
                                      : last             ? weights_at(panels, 0)
                                                         : weights_at(0, step + piece_depth_);
        const PairedPiece piece{.weights = weights_at(panel, step),
                                .depth_scales = &balance_.depth_scales[step],
                                .column_scales = &balance_.column_scales[column],
                                .depth = std::min(piece_depth_, depth_ - step),
                                .scaled = work.piece,
                                .a = work.rows + step * block_rows_,
                                .a_pitch = piece_depth_,
                                .rows = rows,
                                .sums = work.sums + panel * block_rows_ * kPairedColumns,
                                .is_first = step == 0,
                                .row_surpluses = work.surpluses,
                                .column_surpluses = &balance_.column_surpluses[column],
                                .upcoming = next,
                                .upcoming_bytes = piece_depth_ * b_.step_bytes};
        const PairedEnding ending =
            last ? ending_at(row, column, work.units, work.results + panel * kPairedColumns, leading)
                 : PairedEnding{};
        multiply_(piece, last ? &ending : nullptr);
      }
    }
    output_.store(work.results, leading, row, rows, first_column,
                  std::min(leading, shape_.columns - first_column));
  }

  PairedEnding ending_at(int64_t row, int64_t column, const float* row_units, float* results,
                         int64_t pitch) const {
    const bool direct = output_.is_direct();
    return {.row_units = row_units,
            .column_units = &balance_.column_units[column],
            .c = direct ? reinterpret_cast<float*>(output_.place(row, column)) : results,
            .c_pitch = direct ? output_.pitch() / kBytes : pitch,
            .columns = std::min(kPairedColumns, shape_.columns - column),
            .finish = output_.finish_at(row, column),
            .footprint = output_.footprint_at(row, column)};
  }

  const Multiplication& shape_;
  const RowSource& a_;
  const Panels& b_;
  const Balance& balance_;
  const Output& output_;
  const PairedLoops& loops_;
  PairedLoops::Multiply multiply_;
  int64_t depth_;
  int64_t piece_depth_;

  // A task is a block of rows by some panels, which it takes a span at a time.
  int64_t block_rows_;
  int64_t row_blocks_;
  int64_t task_panels_;
  int64_t column_blocks_;
  int64_t span_;
};

}  // namespace

bool suits_pairing(const MatrixLayout& layout, const FactorTypes& types) {
  return types.arithmetic == Arithmetic::Float32 && layout.matrices.size() == 1 &&
         layout.columns >= kFewestColumns && layout.depth % kPairedChunk == 0 &&
         layout.segments.size() * layout.depth >= kShortestDepth && pairs_products(types.isa);
}

bool is_paired(const Panels* panels, int64_t rows) {
  return panels && panels->balance && rows >= kFewestRows;
}

bool multiply_paired(const Multiplication& shape, const FactorTypes& types, const RowSource& a,
                     const Panels& b, const Output& output, Stream& stream) {
  return PairedBlocking(shape, types, a, b, output, stream.pool().threads()).run(stream);
}

}  // namespace sardonyx::cpu
