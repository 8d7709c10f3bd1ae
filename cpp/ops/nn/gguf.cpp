// DequantizePacked: GGUF's block formats. Each is a formula over fields[blocks, count] of the blocks' bytes.
#include <algorithm>

#include "ops/nn/gguf_codebooks.h"
#include "ops/nn/operands.h"

namespace sardonyx::ops {
namespace {

Value as_float(Value x) { return cast(x, DType::Float32); }

// `count` fields of `bits` bits from each word, lowest first.
Value fields(Value words, int bits, int count) {
  const Value shifted = shift_right(unsqueeze(words, 2), cast(arange(count) * bits, words.dtype()));
  return flatten(shifted & ((1 << bits) - 1), 1, 2);
}

// The fields of each run of `run` bytes come plane by plane: all its lowest fields, then all the next.
Value planes(Value bytes, int bits, int run) {
  const Value runs = unflatten(bytes, 1, {bytes.dim(1) / run, 1, run});
  const Value shifted = shift_right(runs, cast(unsqueeze(arange(8 / bits), 1) * bits, bytes.dtype()));
  return flatten(shifted & ((1 << bits) - 1), 1, 3);
}

// Applies `op` to each element of `x` and the one of `coarse` that covers it.
Value by_group(ScalarOp op, Value x, Value coarse) {
  const Value groups = unflatten(as_float(x), 1, {coarse.dim(1), x.dim(1) / coarse.dim(1)});
  return flatten(map(op, {groups, unsqueeze(as_float(coarse), 2)}), 1, 2);
}
Value times_scales(Value x, Value scales) { return by_group(ScalarOp::Multiply, x, scales); }
Value lowered(Value x, Value minima) { return by_group(ScalarOp::Subtract, x, minima); }

// The rows of a table, one after the other.
Value look_up(Tensor table, Value indices) {
  const Value found = take(constant(std::move(table)), cast(indices, DType::Int32), 0);
  return flatten(found, 1, found.rank() - 1);
}
Value look_up(const std::vector<int8_t>& levels, Value indices) {
  return look_up(Tensor::of(DType::Int8, {std::ssize(levels)}, levels), indices);
}
Value nonlinear(Value codes) {
  return look_up({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, codes);
}
Value doubled_float4(Value codes) {
  return look_up({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, codes);
}

Value as_half(Value word) { return as_float(bitcast(cast(word, DType::UInt16), DType::Float16)); }
Value nine_bits_or_more(Value low, Value high) {
  return cast(low, DType::UInt32) | shift_left(cast(high, DType::UInt32), 8);
}

struct Blocks {
  Value all;  // uint8[blocks, size]

  Value bytes(int offset, int count) const { return slice(all, 1, offset, count); }
  Value signed_bytes(int offset, int count) const { return bitcast(bytes(offset, count), DType::Int8); }
  // Little-endian, of `width` bytes, `step` bytes apart; as uint32.
  Value words(int offset, int count, int width, int step) const {
    Value word = scalar(0, DType::UInt32);
    for (int i = 0; i < width; ++i)
      word = word | shift_left(cast(slice(all, 1, offset + i, count, step), DType::UInt32), 8 * i);
    return word;
  }
  Value half(int offset) const { return as_half(words(offset, 1, 2, 2)); }
  Value nibbles(int offset, int count) const { return fields(bytes(offset, count), 4, 2); }
};

Value five_bits(Blocks b, int offset) {
  return planes(b.bytes(offset + 4, 16), 4, 16) | shift_left(fields(b.bytes(offset, 4), 1, 8), 4);
}

Value q4_0(Blocks b) { return (as_float(planes(b.bytes(2, 16), 4, 16)) - 8) * b.half(0); }
Value q4_1(Blocks b) { return as_float(planes(b.bytes(4, 16), 4, 16)) * b.half(0) + b.half(2); }
Value q5_0(Blocks b) { return (as_float(five_bits(b, 2)) - 16) * b.half(0); }
Value q5_1(Blocks b) { return as_float(five_bits(b, 4)) * b.half(0) + b.half(2); }
Value q8_0(Blocks b) { return as_float(b.signed_bytes(2, 32)) * b.half(0); }
Value q8_1(Blocks b) { return as_float(b.signed_bytes(4, 32)) * b.half(0); }
Value q1_0(Blocks b) { return where(equal(fields(b.bytes(2, 16), 1, 8), 0), -b.half(0), b.half(0)); }
Value q2_0(Blocks b) { return (as_float(fields(b.bytes(2, 16), 2, 4)) - 1) * b.half(0); }

Value q2_k(Blocks b) {
  const Value scales = b.bytes(0, 16);
  return lowered(times_scales(planes(b.bytes(16, 64), 2, 32), as_float(scales & 15) * b.half(80)),
                 as_float(shift_right(scales, 4)) * b.half(82));
}

Value q3_k(Blocks b) {
  const Value scales = planes(b.bytes(96, 8), 4, 8) | shift_left(planes(b.bytes(104, 4), 2, 4), 4);
  const Value codes = planes(b.bytes(32, 64), 2, 32) | shift_left(planes(b.bytes(0, 32), 1, 32), 2);
  return times_scales(as_float(codes) - 4, (as_float(scales) - 32) * b.half(108));
}

// Eight 6-bit scales and minima in twelve bytes: the last four borrow the top bits of the first four's bytes.
Value with_six_bit_scales(Blocks b, Value codes) {
  const auto eight = [](Value first, Value low) {
    return as_float(concat({first & 63, low | shift_left(shift_right(first, 6), 4)}, 1));
  };
  return lowered(times_scales(codes, eight(b.bytes(4, 4), b.bytes(12, 4) & 15) * b.half(0)),
                 eight(b.bytes(8, 4), shift_right(b.bytes(12, 4), 4)) * b.half(2));
}

Value q4_k(Blocks b) { return with_six_bit_scales(b, planes(b.bytes(16, 128), 4, 32)); }

Value q5_k(Blocks b) {
  return with_six_bit_scales(b,
                             planes(b.bytes(48, 128), 4, 32) | shift_left(planes(b.bytes(16, 32), 1, 32), 4));
}

Value q6_k(Blocks b) {
  const Value codes = planes(b.bytes(0, 128), 4, 64) | shift_left(planes(b.bytes(128, 64), 2, 32), 4);
  return times_scales(as_float(codes) - 32, as_float(b.signed_bytes(192, 16)) * b.half(208));
}

Value q8_k(Blocks b) {
  return as_float(b.signed_bytes(4, 256)) * bitcast(b.words(0, 1, 4, 4), DType::Float32);
}

// Each byte of `signs` negates some of eight weights.
Value with_signs(Value x, Value signs) {
  return where(equal(fields(cast(signs, DType::UInt8), 1, 8), 0), x, -x);
}

// Seven signs, and an eighth that makes the count of negative ones even.
Value with_even_signs(Value x, Value seven) {
  Value parity = seven;
  for (const int distance : {4, 2, 1}) parity = map(ScalarOp::Xor, {parity, shift_right(parity, distance)});
  return with_signs(x, seven | shift_left(parity & 1, 7));
}

Value half_step_scales(Blocks b, Value steps, double unit) {
  return b.half(0) * (as_float(steps) + 0.5) * unit;
}
Value odd_scales(Value scale, Value steps) { return scale * (as_float(steps) * 2 + 1); }

// Each word of `extra` holds four sets of signs, and a scale above them.
Value xxs(Blocks b, Codebook book, Value indices, Value extra, double unit) {
  const Value scales = half_step_scales(b, shift_right(extra, 28), unit);
  return with_even_signs(times_scales(look_up(codebook(book), indices), scales), fields(extra, 7, 4));
}

Value iq2_xxs(Blocks b) {
  return xxs(b, Codebook::IQ2XXS, fields(b.words(2, 8, 4, 8), 8, 4), b.words(6, 8, 4, 8), 0.25);
}
Value iq3_xxs(Blocks b) { return xxs(b, Codebook::IQ3XXS, b.bytes(2, 64), b.words(66, 8, 4, 4), 0.5); }

Value iq2_xs(Blocks b) {
  const Value words = b.words(2, 32, 2, 2);
  const Value points = look_up(codebook(Codebook::IQ2XS), words & 511);
  return with_even_signs(times_scales(points, half_step_scales(b, b.nibbles(66, 8), 0.25)),
                         shift_right(words, 9));
}

Value iq2_s(Blocks b) {
  const Value points =
      look_up(codebook(Codebook::IQ2S), nine_bits_or_more(b.bytes(2, 32), fields(b.bytes(66, 8), 2, 4)));
  return with_signs(times_scales(points, half_step_scales(b, b.nibbles(74, 8), 0.25)), b.bytes(34, 32));
}

Value iq3_s(Blocks b) {
  const Value points =
      look_up(codebook(Codebook::IQ3S), nine_bits_or_more(b.bytes(2, 64), fields(b.bytes(66, 8), 1, 8)));
  return with_signs(times_scales(points, odd_scales(b.half(0), b.nibbles(106, 4))), b.bytes(74, 32));
}

// Ternary points, moved an eighth down where `downward` is nonzero and up elsewhere.
Value iq1(Value low, Value high, Value downward, Value scales) {
  const Value shifts = where(equal(downward, 0), scalar(-0.125, DType::Float32), 0.125);
  return times_scales(lowered(look_up(codebook(Codebook::IQ1S), nine_bits_or_more(low, high)), shifts),
                      scales);
}

Value iq1_s(Blocks b) {
  const Value words = b.words(34, 8, 2, 2);
  return iq1(b.bytes(2, 32), fields(words, 3, 4), shift_right(words, 15),
             odd_scales(b.half(0), shift_right(words, 12) & 7));
}

// The block's scale is spread over the top nibbles of four words.
Value iq1_m(Blocks b) {
  const Value words = b.words(48, 4, 2, 2);
  const Value pieces = shift_left(shift_right(words, 12), cast(arange(4) * 4, DType::UInt32));
  const Value scale = as_half(reduce(Reduction::Sum, pieces, {1}, /*keep_axes=*/true));
  const Value high = b.nibbles(32, 16);
  return iq1(b.bytes(0, 32), high & 7, high & 8, odd_scales(scale, fields(words, 3, 4)));
}

Value iq4_nl(Blocks b) { return as_float(nonlinear(planes(b.bytes(2, 16), 4, 16))) * b.half(0); }

Value iq4_xs(Blocks b) {
  const Value scales = b.nibbles(4, 4) | shift_left(fields(b.bytes(2, 2), 2, 4), 4);
  return times_scales(nonlinear(planes(b.bytes(8, 128), 4, 16)), (as_float(scales) - 32) * b.half(0));
}

// A byte is a fraction in base 3: multiplying by 3 wraps the next digit to the top.
Value tq1_0(Blocks b) {
  const Value powers = constant(Tensor::of<uint8_t>(DType::UInt8, {5, 1}, {1, 3, 9, 27, 81}));
  const auto fractions = [&](int offset, int count, int digits) {
    return flatten(unsqueeze(b.bytes(offset, count), 1) * slice(powers, 0, 0, digits), 1, 2);
  };
  const Value all = concat({fractions(0, 32, 5), fractions(32, 16, 5), fractions(48, 4, 4)}, 1);
  return as_float(shift_right(widen(all) * 3, 8) - 1) * b.half(52);
}

Value tq2_0(Blocks b) { return (as_float(planes(b.bytes(0, 64), 2, 32)) - 1) * b.half(64); }

// The scale is 2^(byte - 128), for every byte: half of float8_e8m0's, without its NaN.
Value mxfp4(Blocks b) {
  const Value exponent = b.words(0, 1, 1, 1);
  const Value bits = where(less(exponent, 2), shift_left(exponent + 1, 21), shift_left(exponent - 1, 23));
  return as_float(doubled_float4(planes(b.bytes(1, 16), 4, 16))) * bitcast(bits, DType::Float32);
}

// The scales are half of float8_e4m3's magnitudes, with its NaN read as 0 or, if the sign is set, as a
// number.
Value nvfp4(Blocks b) {
  const Value bytes = b.bytes(0, 4);
  const Value magnitudes = as_float(bitcast(bytes & 127, DType::Float8E4M3FN));
  const Value scales = where(equal(bytes, 127), 0, where(equal(bytes, 255), 480, magnitudes)) * 0.5;
  return times_scales(doubled_float4(planes(b.bytes(4, 32), 4, 8)), scales);
}

struct Format {
  std::string_view name;
  int elements;
  int bytes;
  Value (*decode)(Blocks);
};

constexpr Format kFormats[] = {
    {"gguf:q4_0", 32, 18, q4_0},     {"gguf:q4_1", 32, 20, q4_1},        {"gguf:q5_0", 32, 22, q5_0},
    {"gguf:q5_1", 32, 24, q5_1},     {"gguf:q8_0", 32, 34, q8_0},        {"gguf:q8_1", 32, 36, q8_1},
    {"gguf:q1_0", 128, 18, q1_0},    {"gguf:q2_0", 64, 18, q2_0},        {"gguf:q2_k", 256, 84, q2_k},
    {"gguf:q3_k", 256, 110, q3_k},   {"gguf:q4_k", 256, 144, q4_k},      {"gguf:q5_k", 256, 176, q5_k},
    {"gguf:q6_k", 256, 210, q6_k},   {"gguf:q8_k", 256, 292, q8_k},      {"gguf:iq1_s", 256, 50, iq1_s},
    {"gguf:iq1_m", 256, 56, iq1_m},  {"gguf:iq2_xxs", 256, 66, iq2_xxs}, {"gguf:iq2_xs", 256, 74, iq2_xs},
    {"gguf:iq2_s", 256, 82, iq2_s},  {"gguf:iq3_xxs", 256, 98, iq3_xxs}, {"gguf:iq3_s", 256, 110, iq3_s},
    {"gguf:iq4_nl", 32, 18, iq4_nl}, {"gguf:iq4_xs", 256, 136, iq4_xs},  {"gguf:tq1_0", 256, 54, tq1_0},
    {"gguf:tq2_0", 256, 66, tq2_0},  {"gguf:mxfp4", 32, 17, mxfp4},      {"gguf:nvfp4", 64, 36, nvfp4}};

Results dequantize_packed(Node& node) {
  const std::string name = node.text("format");
  const Format* format =
      std::find_if(std::begin(kFormats), std::end(kFormats), [&](const Format& f) { return f.name == name; });
  require(format != std::end(kFormats), "format must be one that ONNX defines, such as gguf:q4_0, got '",
          name, "'");
  const DType dtype = node.dtype("output_dtype");
  require(is_float(dtype) && info(dtype).bits >= 16, "output_dtype must be a float of 16 bits or more, got ",
          dtype);
  const Shape& shape = node.integers("shape");
  require(!shape.empty() && shape.back() % format->elements == 0, "shape must end in a multiple of ",
          format->elements, ", got ", shape);
  const int64_t count = element_count(shape) / format->elements;
  const Blocks blocks{
      reshape(with_shape(node.input(0), "x", {count * format->bytes}), {count, format->bytes})};
  return reshape(cast(format->decode(blocks), node.working_type(dtype)), to_dims(shape));
}

const Family kGgufFamily("", {{"DequantizePacked", dequantize_packed}});

}  // namespace
}  // namespace sardonyx::ops
