#include "targets/cpu/conv/geometry.h"

#include <cstring>

namespace sardonyx::cpu {
namespace {

// A piece of a line that stays in L1 while it is transposed, and the least that is worth a thread.
constexpr int64_t kPieceElements = 4 << 10;
constexpr int64_t kStagingGrain = 8 << 10;

int64_t staged_width(const SlidingAxis& axis, bool padded) {
  return padded ? (axis.positions - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1 : axis.extent;
}

}  // namespace

Geometry::Geometry(const Argument& image)
    : images(image.shape[0]),
      image_pitch(image.strides[0]),
      channel_pitch(image.shape.back() == 1 ? 1 : image.strides.back()),
      groups(1),
      channels(image.shape.back()),
      filters(0),
      rank(static_cast<int>(image.shape.size()) - 2) {
  for (int i = 0; i < rank; ++i)
    axes[i] = {image.shape[i + 1], image.strides[i + 1], image.shape[i + 1], 1, 1, 1, 0};
}

Geometry::Geometry(const ir::Conv& conv, const Launch& launch) : Geometry(launch.inputs[0]) {
  const Argument& x = launch.inputs[0];
  const Shape& kernel = launch.inputs[1].shape;
  const Shape& result = launch.outputs[0].shape;
  groups = conv.groups;
  padding = conv.padding;
  channels /= groups;
  filters = result.back() / groups;
  rank = 0;
  for (size_t i = 0; i + 2 < x.shape.size(); ++i) {
    const SlidingAxis axis{x.shape[i + 1],  x.strides[i + 1],  result[i + 1],  kernel[i + 1],
                           conv.strides[i], conv.dilations[i], launch.sizes[i]};
    const bool stays = axis.taps == 1 && axis.pad == 0 && axis.positions == axis.extent &&
                       (axis.stride == 1 || axis.extent == 1);
    // A trailing axis of one pixel, as in a signal held as an image, would leave every line that short.
    if (stays && axis.extent == 1) continue;
    const int64_t span = axis.extent * axis.pitch;
    if (stays && rank == 0 && i + 4 < x.shape.size() && (images == 1 || image_pitch == span)) {
      // The frames of a video are images, under a kernel that stays within each.
      images *= axis.extent;
      image_pitch = axis.pitch;
    } else if (stays && rank > 0 && last().stride == 1 && last().pitch == span &&
               2 * (last().taps - 1) * last().dilation <= last().extent) {
      // A kernel down the columns is a dilated one along the whole plane. One that sees much padding skips it
      // quicker by lines.
      SlidingAxis& joined = axes[rank - 1];
      for (int64_t* size : {&joined.extent, &joined.positions, &joined.dilation, &joined.pad})
        *size *= axis.extent;
      joined.pitch = axis.pitch;
    } else {
      axes[rank++] = axis;
    }
  }
  if (rank == 0) axes[rank++] = {1, 0, 1, 1, 1, 1, 0};
}

int64_t Geometry::output_lines() const {
  int64_t lines = images;
  for (int i = 0; i + 1 < rank; ++i) lines *= axes[i].positions;
  return lines;
}

int64_t Geometry::outer_taps() const {
  int64_t taps = 1;
  for (int i = 0; i + 1 < rank; ++i) taps *= axes[i].taps;
  return taps;
}

void Geometry::find_lines(int64_t output_line, int element_bytes, const std::byte** lines) const {
  int64_t positions[kMaxRank];
  for (int i = rank - 2; i >= 0; --i) {
    positions[i] = output_line % axes[i].positions;
    output_line /= axes[i].positions;
  }
  lines[0] = data + output_line * image_pitch * element_bytes;
  // Each axis multiplies the list, from the back so that it can do so in place.
  for (int64_t i = 0, count = 1; i + 1 < rank; count *= axes[i++].taps) {
    const SlidingAxis& axis = axes[i];
    for (int64_t outer = count - 1; outer >= 0; --outer) {
      const std::byte* origin = lines[outer];
      for (int64_t tap = 0; tap < axis.taps; ++tap) {
        const int64_t at = axis.source(positions[i], tap);
        lines[outer * axis.taps + tap] =
            origin && axis.holds(at) ? origin + at * axis.pitch * element_bytes : nullptr;
      }
    }
  }
}

void fill_padding(std::byte* to, int64_t count, int width, int padding) {
  if (padding == 0 || width == 1) return void(std::memset(to, padding, count * width));
  if (width == 2)
    return void(std::fill_n(reinterpret_cast<int16_t*>(to), count, static_cast<int16_t>(padding)));
  std::fill_n(reinterpret_cast<int32_t*>(to), count, padding);
}

Geometry Staging::of(Geometry geometry) const {
  SlidingAxis& last = geometry.axes[geometry.rank - 1];
  last.extent = staged_width(last, pads_lines);
  if (pads_lines) last.pad = 0;
  geometry.channels = group_pitch;
  geometry.channel_pitch = 1;
  geometry.image_pitch = geometry.groups * group_pitch;
  for (int i = geometry.rank - 1; i >= 0; --i) {
    geometry.axes[i].pitch = geometry.image_pitch;
    geometry.image_pitch *= geometry.axes[i].extent;
  }
  return geometry;
}

void Staging::copy(const Geometry& geometry, const BlockConverter& converter, std::byte* to,
                   ThreadPool& pool) const {
  Nest<1> lines;
  lines.push({geometry.images, {geometry.image_pitch}});
  for (int i = 0; i + 1 < geometry.rank; ++i) lines.push({geometry.axes[i].extent, {geometry.axes[i].pitch}});
  const SlidingAxis& last = geometry.last();
  const int64_t width = staged_width(last, pads_lines), shift = pads_lines ? last.pad : 0;
  const int64_t pixel = geometry.groups * group_pitch;
  const int64_t piece = std::max<int64_t>(kPieceElements / pixel, 16), pieces = divide_up(width, piece);
  // Without gaps between the groups, all channels are one run.
  const bool gaps = group_pitch != geometry.channels * repeats;
  const int64_t runs = gaps ? geometry.groups : 1, run = geometry.groups * geometry.channels / runs;
  const int from_width = converter.from_width(), to_width = converter.to_width();

  const int64_t grain = divide_up(kStagingGrain, std::max<int64_t>(std::min(piece, width) * pixel, 1));
  pool.for_each(lines.size() * pieces, grain, [&](int64_t task, int) {
    const int64_t line = task / pieces, begin = task % pieces * piece, end = std::min(begin + piece, width);
    const int64_t low = std::clamp(shift, begin, end), high = std::clamp(shift + last.extent, low, end);
    const auto place = [&](int64_t x) { return to + (line * width + x) * pixel * to_width; };
    fill_padding(place(begin), (low - begin) * pixel, to_width, geometry.padding);
    if (gaps) std::memset(place(low), 0, place(high) - place(low));
    fill_padding(place(high), (end - high) * pixel, to_width, geometry.padding);
    const int64_t origin = Nest<1>::Cursor(lines, line)[0] + (low - shift) * last.pitch;
    if (repeats > 1 && !gaps && geometry.channel_pitch == 1 && last.pitch == run && low < high)
      return converter(geometry.data + origin * from_width, {1, 0}, place(low), {repeats, 1},
                       (high - low) * run, repeats);
    for (int64_t r = 0; r < runs && low < high; ++r) {
      for (int64_t copy = 0; copy < repeats; ++copy) {
        converter(geometry.data + (origin + r * run * geometry.channel_pitch) * from_width,
                  {last.pitch, geometry.channel_pitch}, place(low) + (r * group_pitch + copy) * to_width,
                  {pixel, repeats}, high - low, run);
      }
    }
  });
}

Image::Image(const Geometry& source, const std::optional<Staging>& staging, const BlockConverter& converter,
             ScratchLayout& layout)
    : Geometry(staging ? staging->of(source) : source),
      source_(source),
      staging_(staging),
      converter_(converter) {
  if (staging)
    copy_ = layout.add((images * image_pitch + staging->spare_pixels * last().pitch) * converter.to_width());
}

void Image::load(const Argument& input, const ScratchMemory& scratch, ThreadPool& pool) {
  data = source_.data = input.data;
  if (!staging_) return;
  staging_->copy(source_, converter_, copy_.in(scratch), pool);
  data = copy_.in(scratch);
}

}  // namespace sardonyx::cpu
