#include "targets/cpu/gemm/sources.h"

#include <cstring>

namespace sardonyx::cpu {

StridedRows::StridedRows(const Nest<1>& batches, const Nest<1>& rows, int64_t depth, int64_t depth_stride,
                         const GemmTypes& types, const BlockConverter& converter, bool is_permuted)
    : batches_(batches),
      rows_(rows),
      depth_(depth),
      depth_stride_(depth_stride),
      converter_(converter),
      padding_(types.steps(depth) * types.width - depth * converter.to_width()) {
  const bool readable = !converter.converts() && depth % types.kr == 0 && (depth_stride == 1 || depth == 1);
  if (depth > 0 && (!readable || rows.rank > 1 || is_permuted))
    copy_pitch_ = types.steps(depth) * types.width;
}

void StridedRows::fetch(int64_t batch, int64_t first, int64_t count, std::byte* scratch,
                        GemmCall& call) const {
  const int width = converter_.from_width();
  const int64_t origin = origins ? origins[batch] : Nest<1>::Cursor(batches_, batch)[0];
  const Nest<1>::Axis run = rows_.rank ? rows_.axes[rows_.rank - 1] : Nest<1>::Axis{};
  if (copy_pitch_ == 0) {
    call.a = depth_ == 0 ? scratch : data + (origin + first * run.strides[0]) * width;
    call.a_pitch = depth_ == 0 ? 0 : run.strides[0] * width;
    return;
  }
  call.a = scratch;
  call.a_pitch = copy_pitch_;
  for (int64_t row = 1; padding_ > 0 && row <= count; ++row) {
    std::memset(scratch + row * copy_pitch_ - padding_, 0, padding_);
  }
  for (int64_t done = 0, rows = 0; done < count; done += rows) {
    const int64_t row = order ? order[first + done] : first + done;
    rows = order ? 1 : std::min(count - done, run.extent - row % run.extent);
    converter_(data + (origin + Nest<1>::Cursor(rows_, row)[0]) * width, {run.strides[0], depth_stride_},
               scratch + done * copy_pitch_, {copy_pitch_ / converter_.to_width(), 1}, rows, depth_);
  }
}

PackedPanels::PackedPanels(const Panels& panels, const GemmShape& shape, const GemmTypes& types,
                           const Nest<1>& batches)
    : panels_(panels), rule_(types.rule), batches_(batches) {
  width = panels.has_columns() ? std::max<int64_t>(shape.columns, 1) : panels.width;
  if (panels.has_columns()) access = Access::Dots;
  // Bytes are widened in registers at no cost.
  if (is_float(types.packed) && types.packed_loop != types.loop && shape.rows >= kRowMultiple)
    access = Access::Widened;
}

void PackedPanels::multiply(GemmCall& call, const Place& place, std::byte* buffer) const {
  const int64_t matrix =
      (origins ? origins[place.batch] : Nest<1>::Cursor(batches_, place.batch)[0]) + place.group;
  call.widened = access == Access::Widened && call.rows >= kRowMultiple ? buffer : nullptr;
  panels_.multiply(call, matrix, place.column, place.step);
  if (rule_) rule_->compensate(panels_, matrix * panels_.per_matrix + place.column / width, place.step, call);
}

StridedPanels::StridedPanels(const Nest<1>& batches, BlockStrides strides, const GemmShape& shape,
                             const GemmTypes& types, const BlockConverter& converter, const Machine& machine)
    : batches_(batches), strides_(strides), depth_(shape.depth), types_(types), converter_(converter) {
  width = types.panel_width(shape.columns, machine.threads());
  // One row takes several panels at once, and short runs of them keep more rows of B on their way.
  if (shape.rows == 1) width = std::min<int64_t>(width, 2 * types.loop->lanes);
  bytes = std::abs(strides.row) * types.steps(shape.depth) * types.width;
  const bool is_readable = !converter.converts() && types.kr == 1;
  access = Access::Copied;
  if (is_readable && strides.column == 1 && (stays_in_l1(bytes, machine.caches) || shape.rows <= kFewRows))
    access = Access::InPlace;
  if (is_readable && types.loop->dots && strides.row == 1 && shape.depth >= kShortestDot &&
      (shape.rows <= kMostDotRows || shape.columns <= kMostDotColumns))
    access = Access::Dots;
}

void StridedPanels::multiply(GemmCall& call, const Place& place, std::byte* buffer) const {
  const int64_t first = place.step * types_.kr;
  const int64_t origin = origins ? origins[place.batch] : Nest<1>::Cursor(batches_, place.batch)[0];
  const int64_t offset = origin + first * strides_.row + place.column * strides_.column;
  const std::byte* const block = data + offset * converter_.from_width();
  call.b = block;
  call.b_pitch = strides_.row * types_.width;
  call.panel_pitch = (access == Access::Dots ? strides_.column : width) * types_.width;
  call.panel_vectors = static_cast<int>(width / types_.loop->lanes);
  if (access == Access::Dots) return types_.loop->dots(call);
  // Nothing may be read past the last columns.
  if (access == Access::Copied || call.columns % types_.loop->lanes != 0) {
    pack_block(converter_, types_.kr, block, strides_, std::min(call.depth * types_.kr, depth_ - first),
               call.columns, buffer, width);
    call.b = buffer;
    call.b_pitch = call.panel_pitch;
  }
  types_.loop->multiply(call);
}

}  // namespace sardonyx::cpu
