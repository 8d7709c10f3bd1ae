// The TopK kernel: a vector scan keeps what beats the k-th best so far, and only that is sorted.
#include <cstring>

#include "ir/primitives.h"
#include "targets/cpu/reduce/row_batches.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kTopKGrain = 4 << 10;
// Up to here the best are kept sorted. Beyond it they are collected, and thinned out when there are 2k.
constexpr int64_t kMaxInserted = 64;

bool precedes(const Leader& a, const Leader& b) {
  return a.key != b.key ? a.key > b.key : a.position < b.position;
}

// Leaves the first k of a row in `best`, which has room for 2k or for the whole row.
template <class Key>
void select(const KeyLoops& loops, const std::byte* row, int64_t length, int64_t k, Leader* best) {
  const auto* keys = reinterpret_cast<const Key*>(row);
  const auto next_above = [&](int64_t begin, int64_t threshold) {
    return loops.find_above(keys, begin, length, threshold);
  };
  if (k <= kMaxInserted) {
    for (int64_t i = 0; i < length; i = i + 1 < k ? i + 1 : next_above(i + 1, best[k - 1].key)) {
      int64_t place = std::min(i, k - 1);
      for (; place > 0 && best[place - 1].key < keys[i]; --place) best[place] = best[place - 1];
      best[place] = {keys[i], i};
    }
    return;
  }
  const auto order = [](const Leader& a, const Leader& b) { return precedes(a, b); };
  int64_t count = std::min(length, 2 * k);
  for (int64_t i = 0; i < count; ++i) best[i] = {keys[i], i};
  for (int64_t i = count; count > k;) {
    std::nth_element(best, best + k - 1, best + count, order);
    const int64_t threshold = best[k - 1].key;
    for (count = k; count < 2 * k && (i = next_above(i, threshold)) < length; ++i)
      best[count++] = {keys[i], i};
  }
  std::sort(best, best + k, order);
}

class TopKKernel final : public Kernel {
 public:
  TopKKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        order_(node.as<ir::TopK>()->largest ? KeyOrder::Ascending : KeyOrder::Descending),
        reader_(node.inputs[0].dtype(), machine.isa) {}

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    const Argument& x = launch.inputs[0];
    const RowBatches batches(x, 1, reader_);
    const int64_t length = batches.length(), k = launch.outputs[0].shape.back(), width = size_of(x.dtype);
    const BlockStrides strides = batches.strides();
    ScratchLayout layout;
    const auto leaders =
        layout.add<Leader>(std::min(length, 2 * k), batches.most_threads(machine_.threads()));
    const auto key_rows = layout.add(batches.bytes(), batches.most_threads(machine_.threads()));
    const auto select_row = reader_.width() == 4 ? select<int32_t> : select<int64_t>;

    return make_command(layout, [=, this, &x, &launch](const ScratchMemory& scratch) {
      batches.run(*machine_.pool, kTopKGrain, [&](const RowBatches::Batch& batch, int thread) {
        Leader* best = leaders.in(scratch, thread);
        std::byte* keys = key_rows.in(scratch, thread);
        reader_.read_keys(x.data, batch.offset, strides, batch.count, length, order_, keys);
        for (int64_t row = 0; row < batch.count; ++row) {
          select_row(reader_.keys(), keys + row * length * reader_.width(), length, k, best);
          const int64_t first = (batch.first + row) * k;
          for (int64_t i = 0; i < k; ++i) {
            const int64_t source = batch.offset + row * strides.row + best[i].position * strides.column;
            std::memcpy(launch.outputs[0].data + (first + i) * width, x.data + source * width, width);
            reinterpret_cast<int64_t*>(launch.outputs[1].data)[first + i] = best[i].position;
          }
        }
      });
    });
  }

  KeyOrder order_;
  Reader reader_;
};

const KernelRegistration top_k_kernel(typeid(ir::TopK), make_kernel<TopKKernel>);

}  // namespace
}  // namespace sardonyx::cpu
