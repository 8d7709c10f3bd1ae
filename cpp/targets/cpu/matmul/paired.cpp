#include "targets/cpu/matmul/paired.h"

#include <atomic>

#include "targets/cpu/isa/paired_product.h"
#include "targets/cpu/matmul/balance.h"

namespace sardonyx::cpu {
namespace {

// With less, scaling the factors costs what pairing saves.
constexpr int64_t kFewestRows = 96, kFewestColumns = 256, kShortestDepth = 256;
// A scaled piece of B stays in L1 while the rows pass through.
constexpr int64_t kPieceDepth = 224;
// A piece of a block's rows stays in L2 for a span of panels, and a round of blocks in the last cache.
constexpr int64_t kBlockRows = 256, kLowestBlock = 32, kRoundBytes = 4 << 20;
constexpr int64_t kSpanPanels = 8;
// So many rows are scaled at a time, which keeps those that the source copies in the cache.
constexpr int64_t kScaledRows = 2 * kPairedRows;
constexpr int64_t kTasksPerThread = 16, kFewestTasksPerThread = 4;

// In each round, the threads first share the scaling of some blocks of rows, and then the products with them.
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
    // An epilogue of its own needs long rows, and a narrow result whole cache lines.
    const int64_t fewest_panels = output.is_direct() ? 1 : 2;
    const int64_t most_rows = std::clamp<int64_t>(kRoundBytes / (depth_ * kBytes), kLowestBlock, kBlockRows);
    const int64_t busy = divide_up(kFewestTasksPerThread * threads * fewest_panels, shape.batches * b.count);
    row_blocks_ = std::max(divide_up(shape.rows, most_rows), std::min(busy, shape.rows / kLowestBlock));
    block_rows_ = round_up(divide_up(shape.rows, row_blocks_), kPairedRows);
    row_blocks_ = divide_up(shape.rows, block_rows_);
    const int64_t blocks = shape.batches * row_blocks_;
    const int64_t fitting = std::max<int64_t>(kRoundBytes / (block_rows_ * depth_ * kBytes), threads);
    round_blocks_ = divide_up(blocks, divide_up(blocks, fitting));

    const int64_t wanted = threads == 1 ? 1 : divide_up(kTasksPerThread * threads, round_blocks_);
    task_panels_ = std::max(divide_up(b.count, wanted), fewest_panels);
    column_blocks_ = divide_up(b.count, task_panels_);
    span_ = divide_up(task_panels_, divide_up(task_panels_, kSpanPanels));
  }

  bool run(Stream& stream) const {
    ScratchLayout own, each;
    const int64_t span_size = block_rows_ * span_ * kPairedColumns;
    const auto fetched = own.add<std::byte>(kScaledRows * a_.scratch_per_row());
    const auto sums = own.add<float>(span_size),
               results = own.add<float>(output_.is_direct() ? 0 : span_size),
               piece = own.add<float>(piece_depth_ * kPairedColumns);
    const auto surpluses = each.add<float>(block_rows_), units = each.add<float>(block_rows_),
               rows = each.add<float>(block_rows_ * round_up(depth_, piece_depth_));
    const Scratch scratch = stream.thread_scratch(own.bytes(), round_blocks_ * each.bytes());
    const auto block_at = [&](int64_t index) {
      std::byte* const place = scratch.common + index % round_blocks_ * each.bytes();
      const int64_t first = index % row_blocks_ * block_rows_;
      return Block{
          index / row_blocks_,
          first,
          std::min(block_rows_, shape_.rows - first),
          {rows.in(place), surpluses.in(place), units.in(place), piece_depth_, block_rows_ * piece_depth_}};
    };

    const int64_t blocks = shape_.batches * row_blocks_, groups = divide_up(block_rows_, kScaledRows);
    for (int64_t first = 0; first < blocks; first += round_blocks_) {
      const int64_t count = std::min(round_blocks_, blocks - first);
      std::atomic<bool> failed = false;
      stream.pool().run(count * groups, [&](int64_t task, int thread) {
        if (!scale_rows(block_at(first + task / groups), task % groups * kScaledRows,
                        fetched.in(scratch.of(thread))))
          failed = true;
      });
      if (failed) return false;
      stream.pool().run(count * column_blocks_, [&](int64_t task, int thread) {
        const Block block = block_at(first + task / column_blocks_);
        std::byte* const place = scratch.of(thread);
        const int64_t begin = task % column_blocks_ * task_panels_,
                      end = std::min(begin + task_panels_, b_.count);
        for (int64_t panel = begin; panel < end; panel += span_)
          run_span(block, panel, std::min(span_, end - panel),
                   {sums.in(place), results.in(place), piece.in(place)});
      });
    }
    return true;
  }

 private:
  static constexpr int64_t kBytes = sizeof(float);

  struct Block {
    int64_t batch;
    int64_t first;
    int64_t rows;
    ScaledRows scaled;
  };

  struct Workspace {
    float* sums;
    float* results;  // for an epilogue that the tiles do not finish
    float* piece;
  };

  bool scale_rows(const Block& block, int64_t row, std::byte* fetched) const {
    if (row >= block.rows) return true;
    Product source{
        .rows = std::min(kScaledRows, block.rows - row), .depth = shape_.depth, .segments = shape_.segments};
    a_.fetch(block.batch, block.first + row, source.rows, fetched, source);
    ScaledRows to = block.scaled;
    to.data += row * piece_depth_;
    to.surpluses += row;
    to.units += row;
    return loops_.scale_rows(source, balance_.depth_units.data(), to);
  }

  void run_span(const Block& block, int64_t first_panel, int64_t panels, const Workspace& work) const {
    const int64_t row = block.batch * shape_.rows + block.first, rows = block.rows;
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
                                .a = block.scaled.data + step * block_rows_,
                                .a_pitch = piece_depth_,
                                .rows = rows,
                                .sums = work.sums + panel * block_rows_ * kPairedColumns,
                                .is_first = step == 0,
                                .row_surpluses = block.scaled.surpluses,
                                .column_surpluses = &balance_.column_surpluses[column],
                                .upcoming = next,
                                .upcoming_bytes = piece_depth_ * b_.step_bytes};
        const PairedEnding ending =
            last ? ending_at(row, column, block.scaled.units, work.results + panel * kPairedColumns, leading)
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
  int64_t row_blocks_;  // in a batch
  int64_t round_blocks_;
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
