// The NonZero and CountNonZero kernels.
#include "targets/cpu/indexing/isa/nonzero.h"

#include "ir/fused/nonzero.h"
#include "targets/cpu/reduce/reader.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kPiece = 4096;
constexpr int64_t kPieceWords = kPiece / 64;
constexpr int64_t kGrainPieces = 8;

// The bits of a stored element that make it nonzero.
uint64_t significant_bits(DType dtype) {
  const bool has_negative_zero =
      is_float(dtype) && dtype != DType::Float8E4M3FNUZ && dtype != DType::Float8E5M2FNUZ;
  return ~uint64_t{0} >> (64 - info(dtype).bits + (has_negative_zero ? 1 : 0));
}

class NonZeroKernel final : public Kernel {
 public:
  NonZeroKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        lists_(node.as<ir::NonZero>() != nullptr),
        dtype_(node.inputs[0].dtype()),
        width_(size_of(dtype_)),
        loops_(loops<NonZeroLoops>(machine.isa)),
        copy_block_(copy_block_for(width_, machine.isa)) {}

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    const int64_t pieces = divide_up(element_count(launch.inputs[0].shape), kPiece);
    ScratchLayout layout;
    const auto before = layout.add<int64_t>(pieces + 1);
    const auto bitmap = layout.add<uint64_t>(lists_ ? pieces * kPieceWords : 0);
    return make_command(layout, [=, this, &launch](const ScratchMemory& scratch) {
      find(launch.inputs[0], launch.outputs[0], before.in(scratch), bitmap.in(scratch));
    });
  }

  // `before` gets how many come before each piece.
  void find(const Argument& x, const Argument& y, int64_t* before, uint64_t* bitmap) const {
    const int64_t size = element_count(x.shape), pieces = divide_up(size, kPiece);
    Nest<1> nest = nest_of(x.shape, x.strides, 0, x.shape.size());
    const Nest<1>::Axis line = nest.take_last();

    machine_.pool->for_each(pieces, kGrainPieces, [&](int64_t piece, int) {
      uint64_t unkept[kPieceWords];
      before[piece + 1] = mark(x.data, nest, line, piece * kPiece, std::min(kPiece, size - piece * kPiece),
                               lists_ ? bitmap + piece * kPieceWords : unkept);
    });
    before[0] = 0;
    for (int64_t piece = 0; piece < pieces; ++piece) before[piece + 1] += before[piece];
    if (!lists_) {
      *reinterpret_cast<int64_t*>(y.data) = before[pieces];
      return;
    }

    const int rank = static_cast<int>(x.shape.size());
    machine_.pool->split(pieces, kGrainPieces / 4, [&](int64_t begin, int64_t end, int) {
      const int64_t count = std::min(before[end], y.shape[0]) - before[begin];
      if (count <= 0) return;
      loops_.list[y.dtype == DType::Int64](
          {bitmap + begin * kPieceWords, begin * kPiece, x.shape.data(), rank}, count,
          y.data + before[begin] * rank * size_of(y.dtype));
    });
  }

  int64_t mark(const std::byte* data, const Nest<1>& lines, const Nest<1>::Axis& line, int64_t first,
               int64_t count, uint64_t* words) const {
    if (dtype_ == DType::Float8E8M0) {  // it has no zero
      std::fill_n(words, kPieceWords, ~uint64_t{0});
      return count;
    }
    const auto loop = loops_.mark[shift_of(width_)];
    Nest<1>::Cursor cursor(lines, first / line.extent);
    int64_t column = first % line.extent;
    if (line.strides[0] == 1 && column + count <= line.extent) {
      return loop(data + (cursor[0] + column) * width_, count, significant_bits(dtype_), words);
    }
    alignas(kAlignment) std::byte gathered[kPiece * sizeof(uint64_t)];
    for (int64_t done = 0; done < count; column = 0, cursor.advance()) {
      const int64_t length = std::min(count - done, line.extent - column);
      copy_block_(data + (cursor[0] + column * line.strides[0]) * width_, {0, line.strides[0]},
                  gathered + done * width_, {0, 1}, 1, length);
      done += length;
    }
    return loop(gathered, count, significant_bits(dtype_), words);
  }

  bool lists_;
  DType dtype_;
  int width_;
  const NonZeroLoops& loops_;
  CopyBlock copy_block_;
};

const KernelRegistration lister(typeid(ir::NonZero), make_kernel<NonZeroKernel>);
const KernelRegistration counter(typeid(ir::CountNonZero), make_kernel<NonZeroKernel>);

}  // namespace
}  // namespace sardonyx::cpu
