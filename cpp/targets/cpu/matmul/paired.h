// Products by Winograd's identity for inner products (1968):
//
//   a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1
//
// The last two terms belong to a row or a column alone, so a pair of steps takes one multiplication and two
// additions. That is quicker where the adders work beside the multipliers. It is accurate only if the factors
// are of one size, so both are scaled by powers of two first.
#pragma once

#include "targets/cpu/matmul/multiplication.h"

namespace sardonyx::cpu {

// Whether constant weights like these are to be packed, and balanced, for paired products.
bool suits_pairing(const MatrixLayout& layout, const FactorTypes& types);

// Whether multiply() tries a paired product of so many rows.
bool is_paired(const Panels* panels, int64_t rows);

// False if A has a row that cannot be scaled. Some of the output may have been written.
bool multiply_paired(const Multiplication& shape, const FactorTypes& types, const RowSource& a,
                     const Panels& b, const Output& output, Stream& stream);

}  // namespace sardonyx::cpu
