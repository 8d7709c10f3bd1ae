#include "targets/cpu/matmul/multiplication.h"

#include <cstring>

#include "targets/cpu/quantized/byte_quads.h"

namespace sardonyx::cpu {
namespace {

// Multiply-adds that are worth handing to another thread: about three microseconds.
constexpr double kGrain = 128 << 10;
// Reading an element of B from memory costs about as much as multiplying it by so many rows.
constexpr int64_t kRowsPerRead = 6;
// Small tasks even out threads that are disturbed.
constexpr int64_t kTasksPerThread = 16;
// A block of A should stay in L2, but must be tall enough to pay for fetching B again.
constexpr int64_t kBlockBytes = 256 << 10;
constexpr int64_t kFewestBlockRows = 12 * kRowMultiple;
constexpr int64_t kMostScratchBytes = 8 << 20;
// Weights up to this size stay in L2. Then a few rows at a time cross all the panels, so that the output and
// the residual are walked in order.
constexpr int64_t kResidentBytes = 160 << 10;
constexpr int64_t kStripRows = 2 * kRowMultiple;
// A panel is used in pieces that fit in L2 together with the next.
constexpr int64_t kPieceBytes = 192 << 10;
// A piece that is packed or widened on the way is smaller, since its source passes through the cache too.
constexpr int64_t kCopiedPieceBytes = 48 << 10;
// The sums that wait for the program runner stay in L1.
constexpr int64_t kSumsBytes = 16 << 10;
// Up to so many rows, copying B costs more than reading it awkwardly.
constexpr int64_t kFewRows = kRowMultiple;
constexpr int64_t kMostRowsWidenedInRegisters = 4 * kRowMultiple;
// An unpacked B of this size stays in L1. A larger one is read along so many rows at once, which the
// hardware can still prefetch: more of them where there are more sums to store in between.
constexpr int64_t kSmallMatrixBytes = 24 << 10;
constexpr int64_t kFewestStreams = 4, kMostStreams = 16;
// A strip is taller where its rows of A and of the output are short.
constexpr int64_t kStripBytes = 16 << 10;
// With few rows or columns, the lanes are better spent along a depth of at least this.
constexpr int64_t kShortestDot = 32;
constexpr int64_t kMostDotRows = 8, kMostDotColumns = 3;
// A product of one row takes this many panels at once.
constexpr int64_t kFlatPanels = 4;

enum class Access : uint8_t { Packed, Widened, InPlace, Copied, Dots };

class Blocking {
 public:
  Blocking(const Multiplication& shape, const FactorTypes& types, const RowSource& a, const RightFactor& b,
           const Output& output, int threads)
      : shape_(shape), types_(types), a_(a), b_(b), output_(output), steps_(types.steps(shape.depth)) {
    const int lanes = types.loop->lanes;
    vectors_ = b.panels ? static_cast<int>(b.panels->width / lanes) : types.panel_vectors(shape.columns);
    // One row takes several panels at once, and short runs of them keep more rows of B on their way.
    if (!b.panels && shape.rows == 1) vectors_ = std::min(vectors_, 2);
    width_ = int64_t{vectors_} * lanes;
    panels_ = divide_up(shape.columns, width_);
    choose_access();
    choose_tasks(threads);
    choose_pieces();
  }

  void run(Stream& stream) const {
    const bool copies_pieces = access_ != Access::Packed && access_ != Access::Dots;
    ScratchLayout layout;
    const auto fetched = layout.add<Fetched>(1);
    const auto rows = layout.add<std::byte>(block_rows_ * a_.scratch_per_row()),
               sums = layout.add<std::byte>(
                   output_.is_direct() ? 0 : strip_rows_ * span_ * width_ * types_.width),
               piece = layout.add<std::byte>(
                   copies_pieces ? piece_segments_ * piece_steps_ * width_ * types_.width : 0);
    const Scratch scratch = stream.thread_scratch(layout.bytes());
    const int64_t tasks = shape_.batches * row_blocks_ * column_blocks_;
    for (int t = 0; t < (tasks == 1 ? 1 : stream.pool().threads()); ++t)
      fetched.in(scratch.of(t))->block = -1;
    stream.pool().run(divide_up(tasks, tasks_per_grain_), [&](int64_t grain, int thread) {
      std::byte* const own = scratch.of(thread);
      const Workspace workspace{fetched.in(own), rows.in(own), sums.in(own), piece.in(own)};
      const int64_t end = std::min(tasks, (grain + 1) * tasks_per_grain_);
      for (int64_t task = grain * tasks_per_grain_; task < end; ++task) run_task(task, workspace);
    });
  }

 private:
  // Consecutive tasks mostly share their rows.
  struct Fetched {
    int64_t block;
    Product product;
  };
  struct Workspace {
    Fetched* fetched;
    std::byte* rows;
    std::byte* sums;
    std::byte* piece;
  };
  // Some rows by some panels of one group.
  struct Patch {
    int64_t row;  // in the output
    int64_t matrix;
    int64_t group;
    int64_t column;  // in the group
    int64_t columns;
  };

  int64_t matrix_bytes() const { return shape_.segments * steps_ * panels_ * width_ * types_.width; }

  void choose_access() {
    if (b_.panels) {
      const bool in_registers = types_.packed_loop->multiply && shape_.rows <= kMostRowsWidenedInRegisters;
      access_ = types_.packed_loop == types_.loop || in_registers ? Access::Packed : Access::Widened;
      return;
    }
    if (types_.loop->dots && !b_.converter->converts() && b_.strides.row == 1 &&
        shape_.depth >= kShortestDot && (shape_.rows <= kMostDotRows || shape_.columns <= kMostDotColumns)) {
      access_ = Access::Dots;
      return;
    }
    const bool readable = !b_.converter->converts() && types_.per_step == 1 && b_.strides.column == 1;
    small_ = std::abs(b_.strides.row) * steps_ * types_.width <= kSmallMatrixBytes;
    access_ = readable && (small_ || shape_.rows <= kFewRows) ? Access::InPlace : Access::Copied;
  }

  void choose_tasks(int threads) {
    const int64_t rows = shape_.rows, units = shape_.groups * panels_;
    const double work = static_cast<double>(shape_.batches * (rows + kRowsPerRead)) *
                        static_cast<double>(units * width_) *
                        static_cast<double>(shape_.segments * steps_ + 8);
    const double most_tasks = threads == 1 ? 1 : kTasksPerThread * threads;
    const auto wanted = static_cast<int64_t>(std::clamp(work / kGrain, 1.0, most_tasks));
    const int64_t wanted_each = divide_up(wanted, shape_.batches);

    resident_ = access_ == Access::Packed ? shape_.groups * matrix_bytes() <= kResidentBytes : small_;
    resident_ &= access_ != Access::Copied;
    const int64_t row_bytes = std::max<int64_t>(shape_.segments * steps_ * types_.width, kAlignment);
    int64_t most_rows = std::max(kBlockBytes / row_bytes, kFewestBlockRows);
    most_rows = std::min(most_rows, kMostScratchBytes / std::max<int64_t>(a_.scratch_per_row(), 1) + 1);
    row_blocks_ = divide_up(rows, most_rows);
    // Threads that take rows keep them in their own caches, from one layer to the next.
    const int64_t fewest_rows = resident_ || units < wanted_each ? kStripRows : kFewestBlockRows;
    const int64_t by_rows = resident_ ? wanted_each : divide_up(wanted_each, units);
    row_blocks_ = std::max(row_blocks_, std::min(by_rows, rows / fewest_rows));
    if (row_blocks_ > 1 && wanted_each > 1) row_blocks_ = round_up(row_blocks_, threads);
    block_rows_ = std::min(rows, round_up(divide_up(rows, row_blocks_), kRowMultiple));
    row_blocks_ = divide_up(rows, block_rows_);

    const int64_t by_columns =
        resident_ && row_blocks_ >= 2 * threads ? 1 : divide_up(wanted_each, row_blocks_);
    block_panels_ = divide_up(units, by_columns);
    if (rows <= 2) block_panels_ = round_up(block_panels_, kFlatPanels);
    if (access_ == Access::InPlace && !small_)
      block_panels_ = divide_up(units, std::min<int64_t>(by_columns, threads));
    column_blocks_ = divide_up(units, block_panels_);
    tasks_per_grain_ = std::max<int64_t>(1, shape_.batches / wanted);
  }

  void choose_pieces() {
    const int64_t row_bytes = (shape_.segments * steps_ + shape_.groups * shape_.columns) * types_.width;
    const bool strips = resident_ && shape_.groups * panels_ > 1;
    strip_rows_ =
        std::min(block_rows_, strips ? std::max(round_down(kStripBytes / row_bytes, kStripRows), kStripRows)
                                     : block_rows_);
    const int64_t step_bytes = width_ * types_.width;
    int64_t most_steps = (access_ == Access::Packed ? kPieceBytes : kCopiedPieceBytes) / step_bytes;
    if (access_ == Access::InPlace && !small_)
      most_steps = std::clamp(2 * shape_.rows, kFewestStreams, kMostStreams);
    // A single tile reads each piece once, so it gains nothing from pieces.
    if ((access_ == Access::Packed && shape_.rows <= 2) || access_ == Access::Dots)
      most_steps = shape_.segments * steps_;
    most_steps = std::max<int64_t>(most_steps, 1);
    piece_steps_ =
        steps_ <= most_steps ? steps_ : round_up(divide_up(steps_, divide_up(steps_, most_steps)), 4);
    piece_segments_ = shape_.segments;
    if (shape_.segments > 1 && shape_.segments * steps_ > most_steps) {
      const int64_t most_segments = std::max<int64_t>(most_steps / steps_, 1);
      piece_segments_ = divide_up(shape_.segments, divide_up(shape_.segments, most_segments));
    }

    const bool one_piece = piece_steps_ == steps_ && piece_segments_ == shape_.segments;
    span_ = std::min(block_panels_, panels_);
    if (!output_.is_direct() || access_ == Access::InPlace) {
      strip_rows_ = std::min(strip_rows_, 2 * kFewestBlockRows);
      // Quantized products have narrow panels and long epilogues, which are quicker on long rows.
      const int64_t fewest = types_.per_step > 1 ? kFlatPanels : 2;
      const int64_t fitting = kSumsBytes / (strip_rows_ * step_bytes);
      span_ = std::min(span_,
                       fitting > kFlatPanels ? round_down(fitting, kFlatPanels) : std::max(fitting, fewest));
    }
    if (access_ == Access::Packed && !one_piece) span_ = 1;
  }

  void run_task(int64_t task, const Workspace& workspace) const {
    const int64_t block = task / column_blocks_, batch = block / row_blocks_;
    const int64_t first_row = (block - batch * row_blocks_) * block_rows_;
    const int64_t rows = std::min(block_rows_, shape_.rows - first_row);
    if (workspace.fetched->block != block) {
      a_.fetch(batch, first_row, rows, workspace.rows, (new (workspace.fetched) Fetched{block, {}})->product);
    }
    const int64_t matrix = b_.batches ? Nest<1>::Cursor(*b_.batches, batch)[0] : 0;
    const int64_t begin = (task - block * column_blocks_) * block_panels_;
    const int64_t end = std::min(begin + block_panels_, shape_.groups * panels_);
    const int64_t first_group = begin / panels_;

    for (int64_t strip = 0; strip < rows; strip += strip_rows_) {
      Product product = workspace.fetched->product;
      product.rows = std::min(strip_rows_, rows - strip);
      if (product.table) {
        product.table += strip;
      } else {
        product.a = static_cast<const std::byte*>(product.a) + strip * product.a_pitch;
      }
      for (int64_t unit = begin, group = first_group; unit < end;) {
        const int64_t panel = unit - group * panels_;
        const int64_t count = std::min({span_, end - unit, panels_ - panel});
        const int64_t column = panel * width_;
        run_patch(product,
                  {batch * shape_.rows + first_row + strip, matrix, group, column,
                   std::min(count * width_, shape_.columns - column)},
                  workspace);
        unit += count;
        group += panel + count == panels_;
      }
    }
  }

  void run_patch(const Product& rows, const Patch& patch, const Workspace& workspace) const {
    const int64_t output_column = patch.group * shape_.columns + patch.column;
    const int64_t leading = patch.columns;
    std::byte* const sums = output_.is_direct() ? output_.place(patch.row, output_column) : workspace.sums;
    Product product = rows;
    product.c_pitch = output_.is_direct() ? output_.pitch() : leading * types_.width;
    product.panel_vectors = vectors_;

    for (int64_t done = 0; done < patch.columns; done += product.columns) {
      // What is copied goes a panel at a time, and so do the last columns of a B that cannot be read past.
      Access access = access_;
      product.columns = patch.columns - done;
      if (access == Access::InPlace && product.columns % types_.loop->lanes != 0) {
        if (product.columns < width_) access = Access::Copied;
        if (product.columns > width_) product.columns = round_down(product.columns, width_);
      }
      if (access == Access::Copied || access == Access::Widened)
        product.columns = std::min(product.columns, width_);
      product.c = sums + done * types_.width;

      for (int64_t segment = 0; segment < shape_.segments; segment += piece_segments_) {
        int64_t step = 0;
        do {
          product.segments = std::min(piece_segments_, shape_.segments - segment);
          product.depth = std::min(piece_steps_, steps_ - step);
          product.accumulates = segment > 0 || step > 0;
          const bool last = segment + product.segments == shape_.segments && step + product.depth == steps_;
          product.finish = last ? output_.finish_at(patch.row, output_column + done) : Finish{};
          product.footprint = last ? footprint_of(patch.row, output_column + done) : Footprint{};
          const int64_t offset = (patch.group * steps_ + step) * types_.width;
          if (rows.table) {
            product.table = rows.table + segment * rows.table_pitch;
            product.table_offset = offset;
          } else {
            product.a = static_cast<const std::byte*>(rows.a) + offset;
          }
          run_piece(product, access, patch.matrix + patch.group, segment * steps_ + step, patch.column + done,
                    workspace.piece);
        } while ((step += piece_steps_) < steps_);
      }
    }
    if (types_.arithmetic == Arithmetic::ByteQuads) {
      Product whole = rows;
      whole.table_offset = patch.group * steps_ * types_.width;
      whole.c = sums;
      whole.c_pitch = product.c_pitch;
      whole.columns = patch.columns;
      whole.depth = steps_;
      add_excesses(*b_.panels, (patch.matrix + patch.group) * panels_ + patch.column / width_, whole);
    }
    output_.store(sums, leading, patch.row, rows.rows, output_column, patch.columns);
  }

  // A strip may be too shallow to hide a miss, so it fetches for the next one.
  Footprint footprint_of(int64_t row, int64_t column) const {
    if (shape_.rows < kFewRows) return {};
    return output_.footprint_at(row + (resident_ && strip_rows_ < block_rows_ ? strip_rows_ : 0), column);
  }

  void run_piece(Product& product, Access access, int64_t matrix, int64_t step, int64_t column,
                 std::byte* copy) const {
    const BlockConverter& converter = *b_.converter;
    product.b = copy;
    product.b_pitch = product.panel_pitch = width_ * types_.width;
    if (b_.panels) {
      const int64_t steps = product.segments * product.depth;
      const std::byte* piece = b_.panels->at(matrix, column / width_) + step * b_.panels->step_bytes;
      product.upcoming_bytes = steps * b_.panels->step_bytes;
      product.upcoming = piece + product.upcoming_bytes;
      if (types_.packed_loop->multiply) {
        product.widened = access == Access::Widened && product.rows >= kRowMultiple ? copy : nullptr;
        product.b = piece;
        product.b_pitch = b_.panels->step_bytes;
        product.panel_pitch = b_.panels->panel_bytes;
        return types_.packed_loop->multiply(product);
      }
      converter(piece, {width_, 1}, copy, {width_, 1}, steps, width_);
    } else {
      const int64_t first = step * types_.per_step;
      const std::byte* piece =
          b_.data + (matrix + first * b_.strides.row + column * b_.strides.column) * converter.from_width();
      if (access == Access::Dots) {
        product.b = piece;
        product.panel_pitch = b_.strides.column * types_.width;
        return types_.loop->dots(product);
      }
      if (access == Access::InPlace) {
        product.b = piece;
        product.b_pitch = b_.strides.row * types_.width;
      } else {
        pack_block(converter, types_.per_step, piece, b_.strides,
                   std::min(product.depth * types_.per_step, shape_.depth - first), product.columns, copy,
                   width_);
      }
    }
    types_.loop->multiply(product);
  }

  const Multiplication& shape_;
  const FactorTypes& types_;
  const RowSource& a_;
  const RightFactor& b_;
  const Output& output_;
  const int64_t steps_;  // in a segment
  int vectors_;
  int64_t width_;
  int64_t panels_;  // in a group
  Access access_ = Access::Packed;
  bool small_ = false;
  bool resident_ = false;

  // A task is a block of rows by a block of panels. It works on a strip of its rows by a span of its panels,
  // and on one piece of their depth at a time.
  int64_t block_rows_ = 0;
  int64_t block_panels_ = 0;
  int64_t row_blocks_ = 0;
  int64_t column_blocks_ = 0;
  int64_t tasks_per_grain_ = 0;
  int64_t strip_rows_ = 0;
  int64_t span_ = 0;
  int64_t piece_segments_ = 0;
  int64_t piece_steps_ = 0;
};

}  // namespace

StridedRows::StridedRows(const std::byte* data, const Nest<1>& batches, const Nest<1>& rows, int64_t depth,
                         int64_t depth_stride, const FactorTypes& types, const BlockConverter& converter)
    : data_(data),
      batches_(batches),
      rows_(rows),
      depth_(depth),
      depth_stride_(depth_stride),
      converter_(converter),
      padding_(types.steps(depth) * types.width - depth * converter.to_width()) {
  const bool readable = !converter.converts() && types.per_step == 1 && (depth_stride == 1 || depth == 1);
  if (depth > 0 && (!readable || rows.rank > 1)) copy_pitch_ = types.steps(depth) * types.width;
}

void StridedRows::fetch(int64_t batch, int64_t first, int64_t count, std::byte* scratch,
                        Product& product) const {
  const int width = converter_.from_width();
  const int64_t origin = Nest<1>::Cursor(batches_, batch)[0];
  const Nest<1>::Axis run = rows_.rank ? rows_.axes[rows_.rank - 1] : Nest<1>::Axis{};
  if (copy_pitch_ == 0) {
    product.a = depth_ == 0 ? scratch : data_ + (origin + first * run.strides[0]) * width;
    product.a_pitch = depth_ == 0 ? 0 : run.strides[0] * width;
    return;
  }
  product.a = scratch;
  product.a_pitch = copy_pitch_;
  for (int64_t row = 1; padding_ > 0 && row <= count; ++row) {
    std::memset(scratch + row * copy_pitch_ - padding_, 0, padding_);
  }
  for (int64_t done = 0, rows = 0; done < count; done += rows) {
    rows = std::min(count - done, run.extent - (first + done) % run.extent);
    converter_(data_ + (origin + Nest<1>::Cursor(rows_, first + done)[0]) * width,
               {run.strides[0], depth_stride_}, scratch + done * copy_pitch_,
               {copy_pitch_ / converter_.to_width(), 1}, rows, depth_);
  }
}

void multiply(const Multiplication& shape, const FactorTypes& types, const RowSource& a, const RightFactor& b,
              const Output& output, Stream& stream) {
  Blocking(shape, types, a, b, output, stream.pool().threads()).run(stream);
}

}  // namespace sardonyx::cpu
