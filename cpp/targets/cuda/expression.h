// Programs as generated CUDA source. It holds only numbers and our own names, never text from a model.
#pragma once

#include <string>

#include "ir/program.h"

namespace sardonyx::cuda {

// A struct whose run() computes a program on the lanes at a cursor. Equal programs share one, for good.
struct Expression {
  std::string name;
  std::string definition;
};

const Expression& expression_of(const ir::Program& program);

const Expression& moving(DType dtype);    // operand 0 as it is; one for all the dtypes of a width
const Expression& widening(DType dtype);  // operand 0 in its compute type
// Node::program, or where that is empty the accumulator as it is.
const Expression& epilogue_of(const ir::Program& program, DType result);

// Appends a load of an operand and its cast to the compute type, and returns the last instruction's index.
int append_widened(ir::Program& program, int operand, DType dtype);

DType of_same_width(DType dtype);  // the unsigned integer type, or complex128
std::string dtype_in_source(DType dtype);
std::string stored_type(DType dtype);  // the C++ type of an element
int64_t bits_of(Number number);        // its element, in the low bits

}  // namespace sardonyx::cuda
