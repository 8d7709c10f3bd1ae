// The Pool kernel. Windows are separable: the input rows under a row of windows are combined into one line,
// and then each window's stretch of that line.
#include "ir/epilogue.h"
#include "ir/primitives.h"
#include "ir/zero_points.h"
#include "targets/cpu/elementwise/program.h"
#include "targets/cpu/reduce/reader.h"
#include "targets/cpu/reduce/reduction.h"
#include "targets/cpu/sliding_axis.h"

namespace sardonyx::cpu {
namespace {

using ir::Reduction;

// The elements of a line that are worked on at a time, where the window allows.
constexpr int64_t kLine = 4096;
constexpr int64_t kPoolGrain = 16 << 10;
// With fewer channels, vectors run along the line instead, over the positions that the stride skips too.
constexpr int64_t kFewPooledChannels = 8;
constexpr int64_t kMaxSkipped = 4;

// The input rows under one row of windows.
struct Stack {
  Nest<2> rows;  // offsets in the input, and row-major positions among its spatial axes
  int64_t offset;
  int64_t position = 0;
};

// The largest of some bytes needs no wider lanes, if it is to be a byte again. Gives that Cast, or -1.
int cast_to_bytes(const ir::Node& node) {
  const DType dtype = node.inputs[0].dtype();
  if (node.as<ir::Pool>()->op != Reduction::Max || !ir::is_byte_code(dtype)) return -1;
  const int cast = ir::only_reader(node.program, ir::find_accumulator(node.program));
  return cast >= 0 && node.program[cast].op == ScalarOp::Cast && node.program[cast].dtype == dtype ? cast
                                                                                                   : -1;
}

class PoolKernel final : public Kernel {
 public:
  PoolKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        pool_(*node.as<ir::Pool>()),
        dtype_(node.inputs[0].dtype()),
        cast_(cast_to_bytes(node)),
        lanes_(cast_ < 0 ? compute_type(dtype_) : dtype_),
        reader_(dtype_, machine.isa, lanes_),
        width_(reader_.width()),
        combine_(loops<ReduceLoops>(machine.isa).combine(combination_of(pool_.op), lanes_)),
        copy_block_(copy_block_for(width_, machine.isa)),
        program_(cast_ < 0 ? node.program : ir::program_after(node.program, cast_, lanes_),
                 pool_.op == Reduction::ArgMax ? DType::Int64 : lanes_, machine.isa),
        has_epilogue_(cast_ + 1 < std::ssize(node.program)) {
    store_number(empty_result(pool_.op, dtype_), empty_);
  }

 private:
  // What one launch's pieces share. A piece is some windows along the last spatial axis.
  struct Geometry {
    const Argument& x;
    int axes;
    SlidingAxis slides[kMaxRank];
    int64_t channels;
    BlockStrides strides;  // from position to position of the last axis, and from channel to channel
    int64_t piece;
    int64_t buffer_bytes;

    const SlidingAxis& last() const { return slides[axes - 1]; }
  };

  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    const Argument& x = launch.inputs[0];
    const Argument& y = launch.outputs[0];
    int axes = static_cast<int>(pool_.kernel.size());
    // A trailing axis of one pixel, as in a signal held as an image, would leave every line that short.
    while (axes > 1 && x.shape[axes] == 1 && y.shape[axes] == 1 && launch.sizes[axes - 1] == 0) --axes;
    Geometry g{x, axes, {}, x.shape.back(), {x.strides[axes], x.shape.back() == 1 ? 1 : x.strides.back()}};
    int64_t rows = x.shape[0], depth = 1;
    for (int i = 0; i < axes; ++i) {
      g.slides[i] = {x.shape[i + 1],   x.strides[i + 1],   y.shape[i + 1], pool_.kernel[i],
                     pool_.strides[i], pool_.dilations[i], launch.sizes[i]};
      if (i + 1 < axes) rows *= y.shape[i + 1];
      depth *= std::clamp<int64_t>(x.shape[i + 1], 1, pool_.kernel[i]);
    }
    const SlidingAxis& last = g.last();
    const int64_t pieces = divide_up(last.positions, std::max<int64_t>(1, kLine / g.channels / last.stride));
    g.piece = divide_up(last.positions, pieces);
    const int64_t span = std::min(last.extent, last.source(g.piece - 1, last.taps - 1) + last.pad + 1);
    // One channel makes short lines, so a band of them is worked on as if they were one.
    const bool banded =
        pool_.op != Reduction::ArgMax && g.channels == 1 && pieces == 1 && last.stride <= kMaxSkipped;
    const int64_t band = banded ? std::max<int64_t>(1, kLine / 2 / std::max(span, g.piece)) : 1;
    g.buffer_bytes =
        divide_up(band * std::max(span, g.piece) * g.channels * sizeof(double), kAlignment) * kAlignment;

    const int64_t tasks = divide_up(rows, band) * pieces,
                  grain = divide_up(kPoolGrain, band * g.piece * g.channels * depth);
    ScratchLayout layout;
    const auto buffers = layout.add(4 * g.buffer_bytes, std::min<int64_t>(tasks, machine_.threads()));
    return make_command(
        layout, [=, this, &y, epilogue = ProgramRunner(program_, launch)](const ScratchMemory& scratch) {
          machine_.pool->for_each(tasks, grain, [&](int64_t task, int thread) {
            std::byte* const own = buffers.in(scratch, thread);
            const int64_t row = task / pieces * band, count = std::min(band, rows - row),
                          first = task % pieces * g.piece;
            const Range windows{first, std::min(last.positions, first + g.piece)};
            if (windows.size() <= 0) return;
            const int64_t pixel = row * last.positions + first;
            std::byte* result = has_epilogue_ ? own : y.data + pixel * g.channels * size_of(y.dtype);
            if (pool_.op == Reduction::ArgMax) {
              locate(g, row, windows, own + g.buffer_bytes, reinterpret_cast<int64_t*>(result));
            } else {
              combine(g, {row, row + count}, windows, own + g.buffer_bytes, result);
            }
            if (has_epilogue_)
              epilogue.store(result, g.channels, pixel, count * windows.size(), 0, g.channels);
          });
        });
  }

  static void find_rows(const Geometry& g, int64_t row, Stack& stack) {
    int64_t counts[kMaxRank], steps[kMaxRank];
    int64_t dense = g.last().extent;
    stack.offset = 0;
    for (int i = g.axes - 2; i >= 0; --i) {
      const SlidingAxis& slide = g.slides[i];
      const int64_t position = row % slide.positions;
      const Range taps = slide.taps_at(position);
      if (taps.size() > 0) {
        stack.offset += slide.source(position, taps.begin) * slide.pitch;
        stack.position += slide.source(position, taps.begin) * dense;
      }
      counts[i] = taps.size();
      steps[i] = dense;
      dense *= slide.extent;
      row /= slide.positions;
    }
    stack.offset += row * g.x.strides[0];
    for (int i = 0; i + 1 < g.axes; ++i) {
      const int64_t dilation = counts[i] > 1 ? g.slides[i].dilation : 0;
      stack.rows.push({counts[i], {dilation * g.x.strides[i + 1], dilation * steps[i]}});
    }
  }

  // For each row of windows, combines the input rows under it over a span of the last axis. Lines are dense.
  void flatten(const Geometry& g, Range rows, Range span, std::byte* lines, std::byte* spare) const {
    const int64_t length = span.size() * g.channels;
    const bool direct = reader_.is_direct(g.strides.column) && g.strides.row == g.channels;
    for (int64_t row = rows.begin, run = 1; row < rows.end; row += run, lines += run * length * width_) {
      Stack stack;
      find_rows(g, row, stack);
      // Rows of an image whose windows are all whole go together.
      const SlidingAxis& down = g.slides[0];
      run = 1;
      if (direct && g.axes == 2 && rows.size() > 1 && stack.rows.size() == down.taps) {
        const int64_t position = row % down.positions;
        run = std::min(rows.end - row, down.positions_of(down.taps - 1, {position, down.positions}).size());
      }
      if (stack.rows.size() == 0) {
        copy_block_(empty_, {0, 0}, lines, {0, 1}, 1, length);
        continue;
      }
      const int64_t offset = stack.offset + span.begin * g.strides.row;
      const Nest<2>::Axis together = direct ? stack.rows.take_last() : Nest<2>::Axis();
      Nest<2>::Cursor cursor(stack.rows, 0);
      for (int64_t i = 0, count = stack.rows.size(); i < count; ++i, cursor.advance()) {
        if (!direct) {
          reader_.copy(g.x.data, offset + cursor[0], g.strides, span.size(), g.channels,
                       i == 0 ? lines : spare, g.channels);
          if (i == 0) continue;
        }
        const std::byte* from = direct ? g.x.data + (offset + cursor[0]) * width_ : spare;
        combine_.across({from, run > 1 ? down.stride * down.pitch : 0, run, length}, together.extent,
                        together.strides[0], lines, i > 0);
      }
    }
  }

  // Several rows come only with one channel.
  void combine(const Geometry& g, Range rows, Range windows, std::byte* lines, std::byte* result) const {
    const SlidingAxis& slide = g.last();
    const int64_t channels = g.channels, pixel = channels * width_, band = rows.size();
    const Range span{std::max<int64_t>(0, slide.source(windows.begin, 0)),
                     std::min(slide.extent, slide.source(windows.end - 1, slide.taps - 1) + 1)};
    if (span.size() <= 0)
      return copy_block_(empty_, {0, 0}, result, {0, 1}, 1, band * windows.size() * channels);
    std::byte* spare = lines + g.buffer_bytes;
    flatten(g, rows, span, lines, spare);
    const int64_t step = slide.dilation * channels;
    const Range whole = slide.positions_of(slide.taps - 1, slide.positions_of(0, windows));

    for (int64_t position = windows.begin; position < windows.end;) {
      const bool is_whole = position == whole.begin && whole.size() > 0;
      const int64_t count = is_whole ? whole.size() : 1;
      const Range taps = is_whole ? Range{0, slide.taps} : slide.taps_at(position);
      const std::byte* from = lines + (slide.source(position, taps.begin) - span.begin) * pixel;
      std::byte* to = result + (position - windows.begin) * pixel;
      const int64_t covered = (count - 1) * slide.stride + 1;
      const BlockStrides banded{windows.size(), 1};
      if (taps.size() == 0) {
        copy_block_(empty_, {0, 0}, to, banded, band, channels);
      } else if (band > 1 && count == 1) {
        combine_.across({from, span.size(), band, 1}, taps.size(), step, spare, false);
        copy_block_(spare, {1, 1}, to, banded, band, 1);
      } else if (band > 1) {
        combine_.across({from, 0, 1, (band - 1) * span.size() + covered}, taps.size(), step, spare, false);
        copy_block_(spare, {span.size(), slide.stride}, to, banded, band, count);
      } else if (slide.stride == 1 || count == 1) {
        combine_.across({from, 0, 1, count * channels}, taps.size(), step, to, false);
      } else if (channels < kFewPooledChannels && slide.stride <= kMaxSkipped) {
        combine_.across({from, 0, 1, covered * channels}, taps.size(), step, spare, false);
        copy_block_(spare, {slide.stride * channels, 1}, to, {channels, 1}, count, channels);
      } else {
        combine_.across({from, slide.stride * channels, count, channels}, taps.size(), step, to, false);
      }
      position += count;
    }
  }

  // Visits the taps in row-major order, each for all the windows that have it.
  void locate(const Geometry& g, int64_t row, Range windows, std::byte* buffers, int64_t* result) const {
    Stack stack;
    find_rows(g, row, stack);
    const SlidingAxis& slide = g.last();
    std::fill_n(result, windows.size() * g.channels, -1);
    const int64_t rows = stack.rows.size();
    if (rows == 0) return;
    const Range taps{slide.taps_at(windows.end - 1).begin, slide.taps_at(windows.begin).end};
    const auto update = width_ == 4 ? overtake<int32_t> : overtake<int64_t>;
    Nest<2>::Cursor cursor(stack.rows, 0);
    for (int64_t left = rows; left > 0; --left, cursor.advance()) {
      for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
        const Range having = slide.positions_of(tap, windows);
        if (having.size() == 0) continue;
        const int64_t source = slide.source(having.begin, tap);
        const Rows keys = reader_.read_keys(g.x.data, stack.offset + cursor[0] + source * g.strides.row,
                                            {g.strides.row * slide.stride, g.strides.column}, having.size(),
                                            g.channels, KeyOrder::Ascending, buffers);
        const int64_t first = (having.begin - windows.begin) * g.channels;
        update(keys, stack.position + cursor[1] + source, slide.stride,
               reinterpret_cast<int64_t*>(buffers + g.buffer_bytes) + first, result + first);
      }
    }
  }

  template <class Key>
  static void overtake(const Rows& keys, int64_t position, int64_t step, int64_t* best, int64_t* where) {
    const Key* key = static_cast<const Key*>(keys.data);
    for (int64_t row = 0; row < keys.count; ++row, position += step) {
      for (int64_t left = keys.length; left > 0; --left, ++key, ++best, ++where) {
        const int64_t wins = -int64_t{*where < 0 || *key > *best};  // a branch would be mispredicted
        *best ^= wins & (*best ^ *key);
        *where ^= wins & (*where ^ position);
      }
    }
  }

  const ir::Pool& pool_;
  DType dtype_;
  int cast_;
  DType lanes_;
  Reader reader_;
  int64_t width_;
  CombineLoops combine_;
  CopyBlock copy_block_;
  CompiledProgram program_;
  bool has_epilogue_;
  alignas(8) std::byte empty_[8];
};

const KernelRegistration pool_kernel(typeid(ir::Pool), make_kernel<PoolKernel>);

}  // namespace
}  // namespace sardonyx::cpu
