// Pack and Unpack: small codes as digits of a group, and groups as a stream of bits.
#include <bit>
#include <limits>

#include "ops/nn/quantization.h"

namespace sardonyx::ops {
namespace {

Value low_bits(Value x, int bits) {
  return bits >= info(x.dtype()).bits ? x : x & static_cast<int64_t>((uint64_t{1} << bits) - 1);
}

}  // namespace

Value regroup_bits(Value x, int from, int to, Dim count) {
  const DType dtype = x.dtype();
  if (from == to) return slice(x, -1, 0, count);
  if (from % to == 0) {
    const Value fields = low_bits(shift_right(unsqueeze(x, -1), cast(arange(from / to) * to, dtype)), to);
    return slice(flatten(fields, -2, -1), -1, 0, count);
  }
  // Each field is the union of the few sources that overlap it.
  const int overlapping = to % from == 0 ? to / from : (to + from - 2) / from + 1;
  const Value first_bit = arange(count) * to;
  Value fields = scalar(0, dtype);
  for (int step = 0; step < overlapping; ++step) {
    const Value source = first_bit / from + step;
    const Value bits = take(x, minimum(source, x.dim(-1) - 1), -1);
    const Value shift = source * from - first_bit;
    const Value moved =
        shift_right(shift_left(bits, cast(maximum(shift, 0), dtype)), cast(maximum(-shift, 0), dtype));
    fields = fields | where(less(source, x.dim(-1)), moved, 0);
  }
  return low_bits(fields, to);
}

namespace {

struct Grouping {
  int64_t radix;
  std::vector<uint64_t> place_values;  // one for each code of a group
  int bits;                            // of a group

  int64_t size() const { return std::ssize(place_values); }
  Dim words(Dim codes, int word_bits) const {
    return ceil_divide(ceil_divide(codes, size()) * bits, word_bits);
  }
  DType holder(DType word) const { return bits > 32 ? DType::UInt64 : bits > 8 ? DType::UInt32 : word; }
  Value places(DType dtype) const {
    return cast(constant(Tensor::of(DType::UInt64, {size()}, place_values)), dtype);
  }
};

Grouping read_grouping(const Node& node) {
  require(node.has("bits") ? !node.has("radix") && !node.has("group_size")
                           : node.has("radix") && node.has("group_size"),
          "expected either bits, or both radix and group_size");
  if (node.has("bits")) {
    const int64_t bits = node.integer("bits");
    require(bits >= 1 && bits <= 8, "bits must be from 1 to 8, got ", bits);
    return {int64_t{1} << bits, {1}, static_cast<int>(bits)};
  }
  Grouping grouping{node.integer("radix")};
  require(grouping.radix >= 2 && grouping.radix <= 256, "radix must be from 2 to 256, got ", grouping.radix);
  const int64_t size = positive_integer(node, "group_size");
  int64_t limit = 1;
  while (grouping.size() < size) {
    require(limit <= std::numeric_limits<int64_t>::max() / grouping.radix,
            "radix ^ group_size must fit in int64, got ", grouping.radix, " ^ ", size);
    grouping.place_values.push_back(limit);
    limit *= grouping.radix;
  }
  grouping.bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(limit - 1)));
  return grouping;
}

Results pack(Node& node) {
  const Grouping grouping = read_grouping(node);
  const DType word = node.dtype("output_type");
  require(word == DType::UInt8 || word == DType::UInt32, "output_type must be uint8 or uint32, got ", word);
  const int axis = node.input(0).axis(node.integer("axis"));
  Value x = move_axis(node.input(0), axis, -1);
  const Dim codes = x.dim(-1);
  const DType holder = grouping.holder(word);
  if (grouping.size() > 1) {
    Dims after(x.rank());
    after.back() = -codes % grouping.size();
    const Value digits = unflatten(pad(x, Dims(x.rank()), after, 0), -1,
                                   {ceil_divide(codes, grouping.size()), grouping.size()});
    x = reduce(Reduction::Sum, cast(digits, holder) * grouping.places(holder), {-1});
  }
  const int word_bits = info(word).bits;
  const Value words =
      regroup_bits(cast(x, holder), grouping.bits, word_bits, grouping.words(codes, word_bits));
  return move_axis(cast(words, word), -1, axis);
}

Results unpack(Node& node) {
  const Grouping grouping = read_grouping(node);
  const int axis = node.input(0).axis(node.integer("axis"));
  const Value words = move_axis(node.input(0), axis, -1);
  const int word_bits = info(words.dtype()).bits;
  const Dim count = node.read_dim(single_element(node.input(1), "count"));
  require(count >= 0 && count <= kMaxElements, "count must be from 0 to ", kMaxElements, ", got ", count);
  require(words.dim(-1) == grouping.words(count, word_bits), count, " codes take ",
          grouping.words(count, word_bits), " words along axis ", axis, ", but X is ", node.input(0));
  const DType holder = grouping.holder(words.dtype());
  Value codes =
      regroup_bits(cast(words, holder), word_bits, grouping.bits, ceil_divide(count, grouping.size()));
  if (grouping.size() > 1) {
    const Value digits = modulo(unsqueeze(codes, -1) / grouping.places(holder), grouping.radix);
    codes = slice(flatten(cast(digits, DType::UInt8), -2, -1), -1, 0, count);
  }
  return move_axis(cast(codes, DType::UInt8), -1, axis);
}

const Family kPackingFamily("", {{"Pack", pack}, {"Unpack", unpack}});

}  // namespace
}  // namespace sardonyx::ops
