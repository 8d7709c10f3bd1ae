// Loops that find nonzero elements, through a bitmap with one bit for each.
#pragma once

#include <cstdint>

namespace sardonyx::cpu {

// The part of a row-major array that a bitmap covers.
struct Bitmap {
  const uint64_t* words;
  int64_t first;  // the position of its first bit in the array
  const int64_t* shape;
  int rank;
};

struct NonZeroLoops {
  // By the base-2 logarithm of the element's width. Sets the bit of each element that has any of the
  // `significant` bits, clears the rest of the last word, and returns how many it set.
  int64_t (*mark[4])(const void* elements, int64_t count, uint64_t significant, uint64_t* words);
  // For int32 and int64. Writes the coordinates of the first `count` set bits, which must exist.
  void (*list[2])(const Bitmap& bitmap, int64_t count, void* coordinates);
};

}  // namespace sardonyx::cpu
