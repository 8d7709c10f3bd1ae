#include "targets/cpu/gemm/quantized/weights.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "core/error.h"
#include "core/weight_memory.h"
#include "targets/cpu/gemm/packing.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kGrainCodes = 16 << 10;

std::optional<Float8Decoding> float8_decoding(DType dtype) {
  const auto decoding = [](int exponent_bits, int bias, uint32_t special_mask, uint32_t special,
                           uint32_t special_bits) {
    const int shift = 8 - exponent_bits;
    return Float8Decoding{shift,
                          0x80000000u | 0x7f000000u >> shift,
                          std::ldexp(1.0f, 127 - bias),
                          special_mask << 24,
                          special << 24,
                          special_bits};
  };
  constexpr uint32_t kInfinity = 0x7f800000, kNan = 0x7fc00000;
  switch (dtype) {
    case DType::Float8E4M3FN: return decoding(4, 7, 0x7f, 0x7f, kNan);
    case DType::Float8E4M3FNUZ: return decoding(4, 8, 0xff, 0x80, kNan);
    case DType::Float8E5M2: return decoding(5, 15, 0x7c, 0x7c, kInfinity);
    case DType::Float8E5M2FNUZ: return decoding(5, 16, 0xff, 0x80, kNan);
    default: return {};
  }
}

// The bytes of the codes as they were given, and where each lies in a word of a panel.
struct CodeSource {
  CodeSource(const Argument& codes, int codes_per_byte, Code code)
      : columns(codes.shape[0]),
        bytes(codes.shape[1]),
        strides{codes.strides[0], codes.strides[1]},
        fields(codes_per_byte),
        bits(std::min(info(codes.dtype).bits, 8 / codes_per_byte)),
        kept_bits(bits_of(code)),
        sign(is_signed_integer(codes.dtype) ? 1u << (bits - 1) : 0) {}

  int64_t columns;
  int64_t bytes;  // of a column
  BlockStrides strides;
  int fields;  // of a byte
  int bits;    // of a field
  int kept_bits;
  uint32_t sign;  // flipping it makes a signed code unsigned, and larger by as much

  int bytes_per_word() const { return 32 / kept_bits / fields; }

  uint32_t to_word(const std::byte* from, int64_t count) const {
    uint32_t word = 0;
    if (count == 4 && strides.column == 1 && bits == kept_bits && fields * bits == 8) {
      std::memcpy(&word, from, sizeof word);
      return word ^ sign * 0x01010101;
    }
    for (int i = 0, position = 0; i < count; ++i) {
      const auto byte = static_cast<uint32_t>(from[i * strides.column]) ^ sign;
      for (int field = 0; field < fields; ++field, position += kept_bits)
        word |= (byte >> field * bits & ((1u << bits) - 1)) << position;
    }
    return word;
  }

  void from_word(uint32_t word, std::byte* to, int64_t count) const {
    for (int i = 0; i < count; ++i) {
      uint32_t byte = 0;
      for (int field = 0; field < fields; ++field, word >>= kept_bits)
        byte |= (word & ((1u << bits) - 1)) << field * bits;
      to[i * strides.column] = static_cast<std::byte>(byte ^ sign);
    }
  }

  // Calls visit(word, offset of its first byte, count of bytes) for the words of a panel that hold codes.
  template <class Visit>
  void for_each_word(const QuantizedWeights& weights, int64_t panel, const Visit& visit) const {
    const QuantizedLayout& layout = weights.layout;
    const int64_t first = panel * weights.width, lanes = std::min(weights.width, columns - first);
    const int64_t rows = layout.block * kept_bits / 32, step = bytes_per_word();
    auto* words = reinterpret_cast<uint32_t*>(weights.panel(panel));
    for (int64_t byte = 0; byte < bytes;) {
      words += weights.scale_words() + (layout.has_zero_points ? weights.width : 0);
      for (int64_t row = 0; row < rows && byte < bytes; ++row, byte += step, words += weights.width) {
        for (int64_t lane = 0; lane < lanes; ++lane)
          visit(words[lane], (first + lane) * strides.row + byte * strides.column,
                std::min(step, bytes - byte));
      }
    }
  }
};

// The one number that all zero points are, if there is one.
std::optional<float> uniform_zero_point(const Argument& zero_points) {
  const int width = size_of(zero_points.dtype);
  const auto extent = [&](int axis) { return zero_points.strides[axis] == 0 ? 1 : zero_points.shape[axis]; };
  for (int64_t column = 0; column < extent(0); ++column) {
    for (int64_t block = 0; block < extent(1); ++block) {
      const int64_t offset = column * zero_points.strides[0] + block * zero_points.strides[1];
      if (std::memcmp(zero_points.data + offset * width, zero_points.data, width) != 0) return {};
    }
  }
  return static_cast<float>(load_number(zero_points.dtype, zero_points.data).real());
}

template <class Bits>
bool has_none_of(const Argument& scales, Bits mask) {
  const auto* const data = reinterpret_cast<const Bits*>(scales.data);
  for (int64_t column = 0; column < scales.shape[0]; ++column) {
    for (int64_t block = 0; block < scales.shape[1]; ++block) {
      if (data[column * scales.strides[0] + block * scales.strides[1]] & mask) return false;
    }
  }
  return true;
}

// A scale is often a bfloat16 weight over a power of two. Float32 scales are a fifth of what a step reads.
bool fits_bfloat16(const Argument& scales) {
  switch (scales.dtype) {
    case DType::BFloat16: return true;
    case DType::Float16: return has_none_of<uint16_t>(scales, 0x7);
    case DType::Float32: return has_none_of<uint32_t>(scales, 0xffff);
    default: return false;
  }
}

}  // namespace

std::optional<Code> code_for(const ir::QuantizedMatMul& how, DType dtype) {
  if (!how.levels.empty() || dtype == DType::Float4E2M1) return Code::Level;
  if (float8_decoding(dtype)) return Code::Float8;
  if (!is_integer(dtype) || size_of(dtype) != 1) return {};
  return info(dtype).bits / how.codes_per_byte <= 4 ? Code::Nibble : Code::Byte;
}

QuantizedWeights::QuantizedWeights(const ir::QuantizedMatMul& how, const Argument& codes,
                                   const Argument& scales, std::optional<float> zero_point,
                                   bool has_narrow_scales, Isa isa)
    : code(code_for(how, codes.dtype).value_or(Code::Byte)),
      width(loops<QuantizedLoops>(isa).panel_width),
      panels(divide_up(codes.shape[0], width)) {
  const CodeSource source(codes, how.codes_per_byte, code);
  const int64_t block = round_up(how.block, kBlockMultiple);
  layout = {.block = block,
            .blocks = scales.shape[1],
            .block_bytes =
                ((has_narrow_scales ? 2 : 4) + (zero_point ? 0 : 4) + block * source.kept_bits / 8) * width,
            .has_narrow_scales = has_narrow_scales,
            .has_zero_points = !zero_point,
            .zero_point = zero_point.value_or(0) + static_cast<float>(source.sign),
            .float8 = float8_decoding(codes.dtype).value_or(Float8Decoding{})};
  for (uint8_t i = 0; code == Code::Level && i < kLevelCount; ++i) {
    const auto bits = static_cast<std::byte>(i);
    layout.levels[i] =
        how.levels.empty() ? static_cast<float>(load_number(codes.dtype, &bits).real()) : how.levels[i];
  }
}

void QuantizedWeights::pack(const ir::QuantizedMatMul& how, const Argument& codes, const Argument& scales,
                            const Argument& zero_points, const Machine& machine) {
  const CodeSource source(codes, how.codes_per_byte, code);
  const int64_t block_floats = layout.block_bytes / 4;
  const BlockConverter scale_converter(scales.dtype, DType::Float32, machine.isa);
  const BlockConverter zero_converter(zero_points.dtype, DType::Float32, machine.isa);
  // A code can be a fraction, so that a term would vanish before a large scale reached it. An infinite scale
  // must meet each code, since it makes NaN of a zero. A NaN spoils its column in either order.
  const float largest_scale = is_integer_code(code) ? std::numeric_limits<float>::max() : 256;
  std::atomic<bool> are_ordinary = true;
  const auto pack_panel = [&](int64_t index, int) {
    std::memset(panel(index), 0, layout.blocks * layout.block_bytes);
    auto* const floats = reinterpret_cast<float*>(panel(index));
    const int64_t first = index * width, lanes = std::min(width, source.columns - first);
    const auto place = [&](const BlockConverter& converter, const Argument& from, float* to) {
      converter(from.data + first * from.strides[0] * converter.from_width(),
                {from.strides[1], from.strides[0]}, reinterpret_cast<std::byte*>(to), {block_floats, 1},
                layout.blocks, lanes);
    };
    place(scale_converter, scales, floats);
    for (int64_t b = 0; b < layout.blocks; ++b) {
      if (std::ranges::any_of(std::span(floats + b * block_floats, lanes),
                              [&](float x) { return std::abs(x) > largest_scale; }))
        are_ordinary = false;
    }
    for (int64_t b = 0; layout.has_narrow_scales && b < layout.blocks; ++b) {
      uint32_t* const words = reinterpret_cast<uint32_t*>(panel(index)) + b * block_floats;
      for (int64_t lane = 0; lane < width / 2; ++lane)
        words[lane] = words[lane] >> 16 | std::exchange(words[width / 2 + lane], 0);
    }
    if (layout.has_zero_points) place(zero_converter, zero_points, floats + scale_words());
    for (int64_t b = 0; layout.has_zero_points && b < layout.blocks; ++b) {
      for (int64_t lane = 0; lane < lanes; ++lane)
        floats[b * block_floats + scale_words() + lane] += static_cast<float>(source.sign);
    }
    source.for_each_word(*this, index, [&](uint32_t& word, int64_t offset, int64_t count) {
      word = source.to_word(codes.data + offset, count);
    });
  };
  machine.pool->for_each(panels, divide_up(kGrainCodes, width * layout.block * layout.blocks), pack_panel);
  has_ordinary_scales = are_ordinary;
}

std::shared_ptr<const QuantizedWeights> pack_constant_codes(const ir::Node& node, const Machine& machine) {
  const auto& how = *node.as<ir::QuantizedMatMul>();
  const ir::Values values(node.inputs.begin() + 1, node.inputs.end());
  std::vector<Argument> views;
  std::string name = cat("quantized panels for ", name_of(machine.isa), " ", how.attributes());
  for (const ir::Value value : values) {
    const std::optional<Argument> view = static_view(value);
    if (!view) return {};
    views.push_back(*view);
    name += cat(" ", view->dtype, view->shape, view->strides, value.offset(), " ",
                value.storage().constant->key());
  }
  const ir::Constant& constant = *values[0].storage().constant;
  return constant.derived<QuantizedWeights>(name, [&] {
    std::vector<Tensor> held;
    for (size_t i = 0; i < views.size(); ++i) {
      held.push_back(values[i].storage().constant->tensor());
      views[i].data = held[i].data + values[i].offset().hint() * size_of(views[i].dtype);
    }
    auto weights = std::make_shared<QuantizedWeights>(how, views[0], views[1], uniform_zero_point(views[2]),
                                                      fits_bfloat16(views[1]), machine.isa);
    weights->buffer = allocate_weights(weights->bytes());
    weights->data = weights->buffer->data;
    weights->pack(how, views[0], views[1], views[2], machine);

    const CodeSource source(views[0], how.codes_per_byte, weights->code);
    const bool is_dense =
        views[0].strides == Shape{source.bytes, 1} || views[0].strides == Shape{1, source.columns};
    const bool covers =
        is_dense && views[0].dtype == held[0].dtype && source.columns * source.bytes == held[0].size();
    if (covers && held[0].bytes() >= kSmallestReleased) {
      constant.release([weights, source, dtype = held[0].dtype, shape = held[0].shape] {
        Tensor restored = Tensor::empty(dtype, shape);
        for (int64_t panel = 0; panel < weights->panels; ++panel) {
          source.for_each_word(*weights, panel, [&](uint32_t word, int64_t offset, int64_t count) {
            source.from_word(word, restored.data + offset, count);
          });
        }
        return restored;
      });
    }
    return weights;
  });
}

}  // namespace sardonyx::cpu
