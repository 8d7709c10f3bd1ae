// Algorithms on UTF-8 text.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/number.h"

namespace sardonyx::ops {

// Floats in plain notation, with the fewest digits that read back the same; also NaN, INF and -INF.
std::string format_number(Number number);
// An integer keeps all its digits if `dtype` is an integer type. InputError for what is not a number.
Number parse_number(std::string_view text, DType dtype, CastMode mode = {});

// By Unicode's one-to-one mappings, whatever the process's locale is.
std::string change_case(std::string_view text, bool upper);

// An empty delimiter stands for runs of white space, and drops those at the ends. A negative limit is none.
std::vector<std::string_view> split_text(std::string_view text, std::string_view delimiter,
                                         int64_t most_splits);

}  // namespace sardonyx::ops
