// One launch of a convolution as numbers, and the input image in the form that the loops read.
#pragma once

#include "ir/primitives.h"
#include "targets/cpu/elementwise/conversion.h"
#include "targets/cpu/sliding_axis.h"

namespace sardonyx::cpu {

// A "line" is the pixels along the last spatial axis. There is always at least one axis.
struct Geometry {
  Geometry(const ir::Conv& conv, const Launch& launch);
  explicit Geometry(const Argument& image);  // under a kernel of one tap, and with no filters

  const std::byte* data = nullptr;  // set in each run
  int64_t images;
  int64_t image_pitch;
  int64_t channel_pitch;
  int64_t groups;
  int64_t channels;  // of the input, in one group
  int64_t filters;   // in one group
  int padding = 0;   // as ir::Conv::padding
  int rank;
  SlidingAxis axes[kMaxRank];

  const SlidingAxis& last() const { return axes[rank - 1]; }
  int64_t output_lines() const;
  int64_t output_pixels() const { return output_lines() * last().positions; }
  int64_t outer_taps() const;
  // Writes outer_taps() addresses: the input lines that an output line reads, and null for padding.
  void find_lines(int64_t output_line, int element_bytes, const std::byte** lines) const;
};

// Fills `count` elements with what the padding holds.
void fill_padding(std::byte* to, int64_t count, int width, int padding);

// How an input is copied when the loops cannot read it where it lies: dense, channels last, and converted.
struct Staging {
  bool pads_lines = false;   // each line gets the padding that its windows reach
  int64_t repeats = 1;       // of each channel
  int64_t spare_pixels = 0;  // that can be read after the last line
  int64_t group_pitch = 0;   // elements for each group of a pixel; padding follows its channels

  Geometry of(Geometry source) const;  // the copy
  void copy(const Geometry& source, const BlockConverter& converter, std::byte* to, ThreadPool& pool) const;
};

// A convolution's input as its loops read it: where it lies, or staged in scratch memory.
class Image : public Geometry {
 public:
  Image(const Geometry& source, const std::optional<Staging>& staging, const BlockConverter& converter,
        ScratchLayout& layout);
  void load(const Argument& input, const ScratchMemory& scratch, ThreadPool& pool);

 private:
  Geometry source_;
  std::optional<Staging> staging_;
  const BlockConverter& converter_;
  Scratch<> copy_;
};

}  // namespace sardonyx::cpu
