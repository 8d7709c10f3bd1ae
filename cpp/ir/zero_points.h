// Products and convolutions of codes that have zero points. A zero point may be absent.
#pragma once

#include "ir/build.h"

namespace sardonyx::ir {

constexpr bool is_byte_code(DType dtype) { return dtype == DType::UInt8 || dtype == DType::Int8; }
// Whether x is a constant, or is likely to be folded to one, as weights are that the model itself quantizes.
bool follows_from_constants(Value x);
// Bytes moved by 128 to the other sign. Codes and their zero point keep their differences.
Value recoded(Value codes);
// Whether it is absent, or a constant that is 0 everywhere, as quantizers write it out for each channel.
bool is_zero(Value zero_point);
// x - zero_point in `dtype`; or x as it is, if that is zero.
Value centred(Value x, Value zero_point, DType dtype);

// (a - a_zero) @ (b - b_zero) in compute_type. Integer operands reach the MatMul as bytes.
Value centred_matmul(Value a, Value a_zero, Value b, Value b_zero);
// The same for a convolution. x_zero is one number, and weights_zero broadcasts to the weights.
Value centred_conv(Value x, Value x_zero, Value weights, Value weights_zero, const Sliding& sliding,
                   int64_t groups);

// A vector among matmul's operands as the matrix that it stands for, and a matrix's result without its axis.
inline Value as_left_matrix(Value a) { return a.rank() == 1 ? unsqueeze(a, 0) : a; }
inline Value as_right_matrix(Value b) { return b.rank() == 1 ? unsqueeze(b, 1) : b; }
Value without_vector_axes(Value x, Value a, Value b);

}  // namespace sardonyx::ir
