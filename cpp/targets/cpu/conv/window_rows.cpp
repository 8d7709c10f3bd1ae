#include "targets/cpu/conv/window_rows.h"

namespace sardonyx::cpu {

void WindowRows::fetch(int64_t, int64_t first, int64_t count, std::byte* scratch, GemmCall& call) const {
  const auto** table = reinterpret_cast<const std::byte**>(scratch);
  const std::byte** lines = table + segments() * count;
  const SlidingAxis axis = geometry_.last();
  const int64_t pixel_bytes = axis.pitch * element_bytes_, step = axis.stride * pixel_bytes;
  int64_t line = first / axis.positions, position = first % axis.positions;
  for (int64_t row = 0, run = 0; row < count; row += run, ++line, position = 0) {
    run = std::min(count - row, axis.positions - position);
    geometry_.find_lines(line, element_bytes_, lines);
    const std::byte** entries = table + row;
    for (int64_t outer = 0; outer < outer_taps_; ++outer) {
      const std::byte* const pixels = lines[outer];

      for (int64_t tap = 0; tap < line_taps_; ++tap, entries += count) {
        const Range inside = axis.positions_of(tap, {position, position + (pixels ? run : 0)});
        const int64_t begin = inside.begin - position, end = inside.end - position,
                      x = axis.source(inside.begin, tap);
        std::fill(entries, entries + begin, zeros_);
        std::fill(entries + end, entries + run, zeros_);
#pragma GCC unroll 4
        for (int64_t i = begin, offset = x * pixel_bytes; i < end; ++i, offset += step)
          entries[i] = pixels + offset;
      }
    }
  }
  call.table = table;
  call.table_pitch = count;
  if (skips_zeros_) call.skipped = zeros_;
}

}  // namespace sardonyx::cpu
