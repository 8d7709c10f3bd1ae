// Reading an epilogue from its accumulator on, for a kernel that does the first steps itself.
#pragma once

#include "ir/program.h"

namespace sardonyx::ir {

int find_accumulator(const Program& program);        // the only one, or -1
int only_reader(const Program& program, int value);  // the one instruction that reads it, once, or -1
const Instruction& other_argument(const Program& program, const Instruction& step, int value);
// The program in which instruction `value` is the accumulator, less what that leaves unread.
Program program_after(Program program, int value, DType dtype = DType::Float32);

}  // namespace sardonyx::ir
