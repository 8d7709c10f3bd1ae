// The Reduce kernel. Work is cut by shape and strides alone, so the thread count never changes a result.
#include <cmath>
#include <cstring>

#include "ir/primitives.h"
#include "targets/cpu/compute_types.h"
#include "targets/cpu/reduce/reader.h"
#include "targets/cpu/reduce/reduction.h"

namespace sardonyx::cpu {
namespace {

using ir::Reduction;

// The elements that are read at a time, and the outputs that are worked on at a time: all within L1.
constexpr int64_t kBlock = 4096;
constexpr int64_t kMaxGroup = 1024;
// Rows shorter than this cost more to fold into one lane than to transpose.
constexpr int64_t kShortRow = 16;
// A task is worth about this many elements. With fewer groups than kEnoughTasks, reductions are cut as well.
constexpr int64_t kReduceGrain = 32 << 10;
constexpr int64_t kEnoughTasks = 64;

// A group is some outputs along one kept axis. It is reduced a block at a time, `depth` elements of one
// reduced axis each, and its blocks may be shared among several tasks, its chunks.
struct Plan {
  Nest<2> groups;  // input, output
  Nest<2>::Axis kept;
  Nest<1> lines;
  Nest<1>::Axis reduced;
  bool alternates;  // whether the lines take turns, a block each, since they share cache lines
  bool across;      // whether vectors lie along the kept axis
  int64_t group;
  int64_t depth;
  int64_t groups_per_axis;
  int64_t blocks_per_line;
  int64_t chunks;

  Plan(const Argument& x, const Argument& y, int axes) {
    const int first = static_cast<int>(x.shape.size()) - axes;
    int64_t dense = element_count(y.shape);
    for (int axis = 0; axis < first; ++axis) {
      dense /= x.shape[axis];
      groups.push({x.shape[axis], {x.strides[axis], dense}});
    }
    lines.push_in_memory_order(axes, [&](int i) {
      return Nest<1>::Axis{x.shape[first + i], {x.strides[first + i]}};
    });
    // A short innermost axis, such as an image's colours, makes tiny blocks, unless kept axes lie around it.
    const int last = lines.rank - 1, longest = lines.longest_axis();
    alternates =
        longest != last && lines.axes[last].extent < kShortRow && lines.axes[longest].extent >= kShortRow;
    int64_t block = alternates ? lines.axes[last].extent : 0;
    for (int i = 0; alternates && i < groups.rank; ++i) {
      if (std::abs(groups.axes[i].strides[0]) < std::abs(lines.axes[longest].strides[0]))
        block *= groups.axes[i].extent;
      alternates = block < 2 * kShortRow;
    }
    reduced = lines.take(alternates ? longest : last);
  }

  void cut(bool direct) {
    const int unit = groups.unit_axis(0);
    const bool long_rows = reduced.extent >= kShortRow;
    across =
        unit >= 0 && groups.axes[unit].extent >= kShortRow / 2 && !(reduced.strides[0] == 1 && long_rows);
    const bool ends_short = groups.rank > 0 && groups.axes[groups.rank - 1].extent < kShortRow / 2;
    kept = groups.take(unit >= 0 && (across || long_rows) ? unit
                       : ends_short                       ? groups.longest_axis()
                                                          : groups.rank - 1);
    across |= !long_rows && kept.extent > reduced.extent;
    if (across) {
      // Read in place, few rows at a time keep the prefetcher's streams few and long.
      const bool in_place = direct && kept.strides[0] == 1;
      const int64_t widest = in_place ? kMaxGroup : kBlock / std::min(reduced.extent, kShortRow);
      group = std::min({kept.extent, widest, kMaxGroup});
      depth = in_place ? (group > 256 ? 8 : 16) : std::min<int64_t>(kBlock / group, direct ? 16 : 64);
    } else {
      const int64_t together = reduced.strides[0] == 1 ? 1 : std::min(kept.extent, kShortRow);
      depth = std::min(reduced.extent, kBlock / together);
      group = std::min({kept.extent, kBlock / depth, kMaxGroup});
    }
    groups_per_axis = divide_up(kept.extent, group);
    blocks_per_line = divide_up(reduced.extent, depth);
    chunks = std::clamp<int64_t>(std::min(kEnoughTasks / group_count(), group * length() / kReduceGrain), 1,
                                 blocks());
  }

  int64_t length() const { return lines.size() * reduced.extent; }
  int64_t blocks() const { return lines.size() * blocks_per_line; }
  int64_t group_count() const { return groups.size() * groups_per_axis; }
};

struct Group {
  int64_t input;
  int64_t output;
  int64_t count;

  Group(const Plan& plan, int64_t number) {
    const Nest<2>::Cursor cursor(plan.groups, number / plan.groups_per_axis);
    const int64_t first = number % plan.groups_per_axis * plan.group;
    input = cursor[0] + first * plan.kept.strides[0];
    output = cursor[1] + first * plan.kept.strides[1];
    count = std::min(plan.group, plan.kept.extent - first);
  }
};

// Combines rows of partial results in a tree, so that the error of a sum grows with its length's logarithm.
class Cascade {
 public:
  static constexpr int kLevels = 5;
  static constexpr int64_t kLevelBytes = kMaxGroup * sizeof(double);

  Cascade(const CombineLoops& loops, int64_t length, std::byte* memory)
      : loops_(loops), length_(length), memory_(memory) {}

  // Adds `depth` rows that are `step` elements apart.
  void add(const void* rows, int64_t depth, int64_t step, int level = 0) {
    loops_.across({rows, 0, 1, length_}, depth, step, at(level), counts_[level] > 0);
    counts_[level] += depth;
    if (counts_[level] >= kFanIn && level + 1 < kLevels) carry(level);
  }

  const std::byte* total() {
    int top = kLevels - 1;
    while (counts_[top] == 0) --top;
    for (int level = 0; level < top; ++level) {
      if (counts_[level] > 0) loops_.across({at(level), 0, 1, length_}, 1, 0, at(top), true);
    }
    return at(top);
  }

 private:
  static constexpr int64_t kFanIn = 16;

  std::byte* at(int level) const { return memory_ + level * kLevelBytes; }
  void carry(int level) {
    counts_[level] = 0;
    add(at(level), 1, 0, level + 1);
  }

  const CombineLoops& loops_;
  int64_t length_;
  std::byte* memory_;
  int64_t counts_[kLevels] = {};
};

struct Buffers {
  std::byte block[kBlock * sizeof(double)];
  std::byte partial[Cascade::kLevelBytes];
  std::byte cascade[Cascade::kLevels * Cascade::kLevelBytes];
  Leader leaders[kMaxGroup];
};

class ReduceKernel final : public Kernel {
 public:
  ReduceKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        reduce_(*node.as<ir::Reduce>()),
        dtype_(node.inputs[0].dtype()),
        finds_position_(reduce_.op == Reduction::ArgMax || reduce_.op == Reduction::ArgMin),
        reader_(dtype_, machine.isa),
        combine_(loops<ReduceLoops>(machine.isa).combine(combination_of(reduce_.op), compute_type(dtype_))),
        copy_block_(copy_block_for(reader_.width(), machine.isa)) {}

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    const Argument& x = launch.inputs[0];
    const Argument& y = launch.outputs[0];
    if (element_count(x.shape) == 0) {
      return make_command({}, [this, &y](const ScratchMemory&) {
        alignas(8) std::byte element[8];
        store_number(empty_result(reduce_.op, dtype_), element);
        copy_block_(element, {0, 0}, y.data, {0, 1}, 1, element_count(y.shape));
      });
    }
    Plan plan(x, y, reduce_.axes);
    int64_t start = 0;
    if (finds_position_ && reduce_.last_of_ties) {
      start = (plan.reduced.extent - 1) * plan.reduced.strides[0] * size_of(dtype_);
      plan.reduced.strides[0] = -plan.reduced.strides[0];
    }
    plan.cut(!finds_position_ && !reader_.widens());

    const int64_t width = finds_position_ ? sizeof(Leader) : reader_.width();
    const int64_t tasks = plan.group_count() * plan.chunks,
                  grain = divide_up(kReduceGrain * plan.chunks, plan.group * plan.length());
    ScratchLayout layout;
    const auto own = layout.add<Buffers>(
        1, std::min<int64_t>(machine_.threads(), task_count(tasks, grain, machine_.threads())));
    const auto chunk_results = layout.add(plan.chunks > 1 ? tasks * plan.group * width : 0);
    return make_command(layout, [=, this, &x, &y](const ScratchMemory& scratch) {
      const std::byte* const data = x.data + start;
      std::byte* const partials = plan.chunks > 1 ? chunk_results.in(scratch) : nullptr;
      machine_.pool->for_each(tasks, grain, [&](int64_t task, int thread) {
        Buffers& buffers = *own.in(scratch, thread);
        const Group group(plan, task / plan.chunks);
        const void* result = reduce_chunk(plan, data, group, task % plan.chunks, buffers);
        if (partials) {
          std::memcpy(partials + task * plan.group * width, result, group.count * width);
        } else {
          finish(plan, group, result, y.data, buffers);
        }
      });
      for (int64_t number = 0; partials && number < plan.group_count(); ++number) {
        const Group group(plan, number);
        Buffers& buffers = *own.in(scratch);
        std::byte* first = partials + number * plan.chunks * plan.group * width;
        finish(plan, group, merge_chunks(plan, group, first, buffers), y.data, buffers);
      }
    });
  }

  const void* reduce_chunk(const Plan& plan, const std::byte* data, const Group& group, int64_t chunk,
                           Buffers& buffers) const {
    const int64_t begin = plan.blocks() * chunk / plan.chunks,
                  end = plan.blocks() * (chunk + 1) / plan.chunks;
    const int64_t lines = plan.lines.size();
    Nest<1>::Cursor line(plan.lines, plan.alternates ? begin % lines : begin / plan.blocks_per_line);
    int64_t position = (plan.alternates ? begin / lines : begin % plan.blocks_per_line) * plan.depth;
    Cascade cascade(combine_, group.count, buffers.cascade);
    if (finds_position_) std::fill_n(buffers.leaders, group.count, Leader());

    for (int64_t block = begin; block < end; ++block) {
      const int64_t depth = std::min(plan.depth, plan.reduced.extent - position);
      const int64_t offset = group.input + line[0] + position * plan.reduced.strides[0];
      BlockStrides strides{plan.kept.strides[0], plan.reduced.strides[0]};
      int64_t rows = group.count, columns = depth;
      if (plan.across) {
        std::swap(strides.row, strides.column);
        std::swap(rows, columns);
      }
      if (finds_position_) {
        const KeyOrder order =
            reduce_.op == Reduction::ArgMax ? KeyOrder::Ascending : KeyOrder::DescendingAfterNan;
        const Rows keys = reader_.read_keys(data, offset, strides, rows, columns, order, buffers.block);
        (plan.across ? reader_.keys().lead_across : reader_.keys().lead_along)(keys, position,
                                                                               buffers.leaders);
      } else if (const Rows values = reader_.read(data, offset, strides, rows, columns, buffers.block);
                 plan.across) {
        cascade.add(values.data, depth, values.pitch);
      } else {
        combine_.along(values, buffers.partial);
        if (end - begin == 1) return buffers.partial;
        cascade.add(buffers.partial, 1, 0);
      }
      if (plan.alternates) {
        line.advance();
        if ((block + 1) % lines == 0) position += depth;
      } else if ((position += depth) == plan.reduced.extent) {
        line.advance();
        position = 0;
      }
    }
    return finds_position_ ? static_cast<const void*>(buffers.leaders) : cascade.total();
  }

  const void* merge_chunks(const Plan& plan, const Group& group, std::byte* partials,
                           Buffers& buffers) const {
    if (finds_position_) {
      auto* leaders = reinterpret_cast<Leader*>(partials);
      for (int64_t chunk = 1; chunk < plan.chunks; ++chunk) {
        const Leader* rivals = leaders + chunk * plan.group;
        for (int64_t i = 0; i < group.count; ++i) {
          if (rivals[i].key > leaders[i].key) leaders[i] = rivals[i];
        }
      }
      return leaders;
    }
    Cascade cascade(combine_, group.count, buffers.cascade);
    for (int64_t chunk = 0; chunk < plan.chunks; ++chunk) {
      cascade.add(partials + chunk * plan.group * reader_.width(), 1, 0);
    }
    return cascade.total();
  }

  void finish(const Plan& plan, const Group& group, const void* result, std::byte* output,
              Buffers& buffers) const {
    const int64_t stride = plan.kept.strides[1];
    if (finds_position_) {
      for (int64_t i = 0; i < group.count; ++i) {
        const int64_t position = static_cast<const Leader*>(result)[i].position;
        reinterpret_cast<int64_t*>(output)[group.output + i * stride] =
            reduce_.last_of_ties ? plan.reduced.extent - 1 - position : position;
      }
      return;
    }
    if (reduce_.op == Reduction::Mean) {
      with_compute_type(compute_type(dtype_), [&, length = plan.length()]<class T>() {
        using Divisor = std::conditional_t<std::is_floating_point_v<T>, T,
                                           std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;
        for (int64_t i = 0; i < group.count; ++i) {
          reinterpret_cast<T*>(buffers.block)[i] =
              static_cast<const T*>(result)[i] / static_cast<Divisor>(length);
        }
      });
      result = buffers.block;
    }
    copy_block_(result, {0, 1}, output + group.output * reader_.width(), {0, stride}, 1, group.count);
  }

  const ir::Reduce& reduce_;
  DType dtype_;
  bool finds_position_;
  Reader reader_;
  CombineLoops combine_;
  CopyBlock copy_block_;
};

const KernelRegistration reduce_kernel(typeid(ir::Reduce), make_kernel<ReduceKernel>);

}  // namespace

Combination combination_of(Reduction op) {
  switch (op) {
    case Reduction::Product: return Combination::Product;
    case Reduction::Max: return Combination::Max;
    case Reduction::Min: return Combination::Min;
    default: return Combination::Sum;
  }
}

Number empty_result(Reduction op, DType dtype) {
  const DType compute = compute_type(dtype);
  if (op != Reduction::Max && op != Reduction::Min) {
    return convert(Number::of(op == Reduction::Mean      ? std::nan("")
                              : op == Reduction::Product ? 1.0
                                                         : 0.0),
                   compute);
  }
  if (is_float(dtype)) return convert(Number::of(op == Reduction::Max ? -HUGE_VAL : HUGE_VAL), compute);
  const int bits = dtype == DType::Bool ? 1 : info(dtype).bits - (is_signed_integer(dtype) ? 1 : 0);
  const auto largest = static_cast<int64_t>(~uint64_t{0} >> (64 - bits));
  return {compute, op == Reduction::Min ? largest : is_signed_integer(dtype) ? ~largest : 0};
}

}  // namespace sardonyx::cpu
