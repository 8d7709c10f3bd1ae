// The formats that a GPU converts by one instruction, `cvt`. The simulator has a twin of each: the software
// conversion, but for a NaN, which the instruction makes positive with every other bit set.
#pragma once

#include "core/formats.h"

#ifdef __CUDA_ARCH__
#define SARDONYX_ARCHITECTURE __CUDA_ARCH__
#else
#define SARDONYX_ARCHITECTURE 900
#endif

namespace sardonyx {

template <DType D>
struct Twin {
  static float widen(int code) {
    const int bits = formats::decode<D, float, int>(code);
    return formats::reinterpret<float>(
        (bits & formats::kFloatMagnitude) > formats::kFloatInfinity ? formats::kFloatMagnitude : bits);
  }
  static int narrow(float x) {
    return x != x ? (1 << (Format<D>::kBits - 1)) - 1
                  : formats::encode<D, float>(formats::reinterpret<int>(x), {});
  }
};

#ifdef __CUDA_ARCH__
#define SARDONYX_CONVERT(twin, result, ...) asm(__VA_ARGS__)
#else
#define SARDONYX_CONVERT(twin, result, ...) result = twin
#endif

template <>
struct Converter<DType::Float16> {
  static float widen(unsigned short code) {
    float x;
    SARDONYX_CONVERT(Twin<DType::Float16>::widen(code), x, "cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(code));
    return x;
  }
  static unsigned short narrow(float x) {
    unsigned short code;
    SARDONYX_CONVERT(Twin<DType::Float16>::narrow(x), code, "cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
    return code;
  }
};

#if SARDONYX_ARCHITECTURE >= 800
template <>
struct Converter<DType::BFloat16> {
  static unsigned short narrow(float x) {
    unsigned short code;
    SARDONYX_CONVERT(Twin<DType::BFloat16>::narrow(x), code, "cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(x));
    return code;
  }
};
#endif

// The instructions for 8-bit floats take pairs, whose second is the low byte.
template <>
struct Converter<DType::Float8E5M2> {
  static float widen(unsigned char code) { return Converter<DType::Float16>::widen(code << 8); }
#if SARDONYX_ARCHITECTURE >= 890
  static unsigned char narrow(float x) {
    unsigned short pair;
    SARDONYX_CONVERT(Twin<DType::Float8E5M2>::narrow(x), pair, "cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;"
                     : "=h"(pair)
                     : "f"(x));
    return pair;
  }
#endif
};

#if SARDONYX_ARCHITECTURE >= 890
template <>
struct Converter<DType::Float8E4M3FN> {
  static float widen(unsigned char code) {
    const unsigned short pair = code;
    unsigned halves;
    SARDONYX_CONVERT(Twin<DType::Float16>::narrow(Twin<DType::Float8E4M3FN>::widen(pair)), halves,
                     "cvt.rn.f16x2.e4m3x2 %0, %1;"
                     : "=r"(halves)
                     : "h"(pair));
    return Converter<DType::Float16>::widen(halves);
  }
  static unsigned char narrow(float x) {
    unsigned short pair;
    SARDONYX_CONVERT(Twin<DType::Float8E4M3FN>::narrow(x), pair, "cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;"
                     : "=h"(pair)
                     : "f"(x));
    return pair;
  }
};
#endif

}  // namespace sardonyx
