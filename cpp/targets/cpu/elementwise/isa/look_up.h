// Any function from a byte to a byte, as a table.
#pragma once

#include <cstdint>

namespace sardonyx::cpu {

constexpr int kByteValues = 256;

struct LookUpLoops {
  // to[i] = table[from[i]], in rows whose pitches are in bytes. `to` overlaps nothing, or is `from`.
  void (*look_up)(const uint8_t* table, const uint8_t* from, int64_t from_pitch, uint8_t* to,
                  int64_t to_pitch, int64_t rows, int64_t columns);
};

}  // namespace sardonyx::cpu
