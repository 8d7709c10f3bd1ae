#include "targets/cpu/conv/winograd.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kStep = sizeof(float);
// Keeps arrays that are walked together out of each other's cache sets.
constexpr int64_t kSkew = kAlignment / kStep;
// Sharing the transformed weights pays when there are several blocks of tiles.
constexpr int64_t kManyTiles = 96;
// Otherwise each block transforms the weights again, and so is larger.
constexpr int64_t kLargeBlock = 64;
// Steps in a chunk. With few tiles the transformed weights are hardly reused, and must stay near L1.
constexpr int64_t kFewTiles = 8, kShortChunk = 48, kLongChunk = 256;
// Of input tiles, for a few microseconds of transforming.
constexpr int64_t kGrainSteps = 512;

int64_t taps_of(const Panels& weights) { return weights.panel_bytes / weights.segment_bytes; }

int64_t longest_chunk(const WinogradForm& form, bool shares_weights, int64_t tiles, const Caches& caches) {
  if (shares_weights) return kLongChunk;
  if (tiles <= kFewTiles) return kShortChunk;
  if (form.depth <= kLongChunk) return kLongChunk;  // in which no sum is stored and loaded again
  // A part's points, its taps and those of the next chunk should stay in L2.
  const int64_t step_bytes = form.points / form.parts * form.weights.width * kStep +
                             2 * taps_of(form.weights) * form.weights.step_bytes;
  return std::clamp(caches.l2 / 2 / step_bytes, kShortChunk, kLongChunk);
}

int64_t chunk_of(const WinogradForm& form, int64_t most) {
  const int64_t depth = round_up(form.depth, kSkew);
  return form.has_chunks ? round_up(divide_up(depth, divide_up(depth, most)), kSkew) : depth;
}

}  // namespace

WinogradBlocking::WinogradBlocking(const Problem& problem, const Caches& caches, int threads) {
  const auto [groups, per_group, group_pixels] = problem.tiles;
  const int64_t tile_bytes = problem.points * problem.depth * kStep;
  const int64_t weight_bytes = tile_bytes * problem.panels * problem.panel_width;
  // Through the last-level cache, which other cores use too.
  const bool can_share = weight_bytes <= std::min(caches.last / 3, 10 * caches.l2);
  shares_weights = problem.must_share_weights || (can_share && groups * per_group >= kManyTiles);
  if (!shares_weights) {
    blocks = divide_up(groups * per_group, kLargeBlock);
    slices = problem.panels < threads ? problem.parts : 1;
    tasks = problem.panels * slices;
    return;
  }
  // A block should stay in L2, yet repay reading the weights.
  const int64_t fewest = (problem.points > 16 || weight_bytes <= caches.l2 / 2 ? 2 : 5) * kRowMultiple;
  const int64_t sum_bytes =
      problem.points * std::min(problem.span, problem.panels) * problem.panel_width * kStep;
  const int64_t most =
      std::clamp(caches.l2 / 2 / (tile_bytes + sum_bytes), fewest, std::max(fewest, 4 * kRowMultiple));
  // Blocks that are a little too large cost less than another round of smaller ones.
  blocks = divide_up(groups, divide_up(most + most / 8, per_group));
  // Each thread that has a slice transforms its block, so the panels are divided only where lower blocks
  // would be too low.
  const int64_t lowest =
      problem.panels > 1 && weight_bytes > caches.l2 / 2 ? 2 * kRowMultiple : kRowMultiple / 2;
  const int64_t even = round_up(blocks, threads);
  blocks = groups * per_group >= even * lowest
               ? even
               : std::max(blocks, std::min<int64_t>(groups * per_group / lowest, threads));
  blocks = std::min(blocks, groups);
  // Small tasks even out threads that are disturbed.
  const int64_t spans =
      threads == 1 ? 1 : std::min(divide_up(problem.panels, problem.span), divide_up(4 * threads, blocks));
  slices = std::min(problem.panels, std::max(spans, divide_up(threads, blocks)));
  tasks = blocks * slices;
}

Winograd::Winograd(const WinogradForm& form, const Geometry& geometry, const std::byte* zeros,
                   const Epilogue& epilogue, const Machine& machine, ScratchLayout& layout)
    : form_(form),
      geometry_(geometry),
      zeros_(zeros),
      epilogue_(epilogue),
      pool_(*machine.pool),
      tiles_(form.tiles_of(geometry)),
      blocking_({form.points, form.parts, form.depth, form.weights.count, form.weights.width, form.span,
                 !form.has_chunks, tiles_},
                machine.caches, machine.threads()),
      chunk_(chunk_of(form, longest_chunk(form, blocking_.shares_weights, tiles_.groups, machine.caches))),
      chunks_(divide_up(form.depth, chunk_)),
      span_(blocking_.shares_weights ? std::min(form.span, form.weights.count) : 1),
      // Without chunks, the last whole vector of a row may reach beyond it.
      row_pitch_(form.has_chunks ? chunk_ : round_up(chunk_, 2 * kSkew) + kSkew),
      weight_pitch_(chunk_ * form.weights.width + kSkew) {
  const int64_t groups = divide_up(tiles_.groups, blocking_.blocks), rows = groups * tiles_.per_group;
  const int64_t columns = span_ * form.weights.width;
  const int64_t threads = std::min<int64_t>(machine.threads(), blocking_.tasks);
  input_pitch_ = rows * row_pitch_ + kSkew;
  sum_pitch_ = round_up(rows * columns, 2 * kSkew) + kSkew;
  const bool by_blocks = blocking_.shares_weights;
  inputs_ = layout.add<float>(chunks_ * form.points * input_pitch_, by_blocks ? threads : 1);
  weights_ = by_blocks ? layout.add<float>(form.weights.count * chunks_ * form.points * weight_pitch_)
                       : layout.add<float>(form.points / form.parts * weight_pitch_, threads);
  sums_ = layout.add<float>(form.points * sum_pitch_,
                            by_blocks || blocking_.slices == 1 ? threads : form.weights.count);
  results_ = layout.add<float>(epilogue.is_direct() ? 0 : groups * tiles_.group_pixels * columns, threads);
  lines_ = layout.add<const std::byte*>(geometry.outer_taps(), threads);
  transformed_ = layout.add<int64_t>(1, threads);
  passed_ = layout.add<bool>(tiles_.groups);
  own_passed_ = layout.add<bool>(groups, threads);

  // A product fetches the transformed weights of the next batch, or else a share of one tap of the next
  // chunk.
  const Panels& packed = form.weights;
  const int64_t taps = taps_of(packed), shares = std::max<int64_t>(form.points / taps, 1);
  upcoming_bytes_ = blocking_.shares_weights ? weight_pitch_ * kStep : chunk_ * packed.step_bytes / shares;
  for (int64_t point = 0; point < form.points; ++point) {
    upcoming_offsets_.push_back(blocking_.shares_weights ? point % form.batch * upcoming_bytes_
                                                         : point / shares % taps * packed.segment_bytes +
                                                               point % shares * upcoming_bytes_);
  }
}

std::span<const RowRun> Winograd::run(const ScratchMemory& scratch) {
  if (blocking_.shares_weights) run_by_blocks(scratch);
  for (int64_t index = 0; !blocking_.shares_weights && index < blocking_.blocks; ++index)
    run_by_panels(scratch, block_at(index));
  failed_.clear();
  const bool* const passed = passed_.in(scratch);
  if (std::find(passed, passed + tiles_.groups, false) == passed + tiles_.groups) return {};
  form_.for_each_failed(geometry_, passed, [this](RowRun run) {
    const bool joins = !failed_.empty() && failed_.back().first + failed_.back().count == run.first &&
                       failed_.back().count < kLargeBlock;
    (joins ? failed_.back() : failed_.emplace_back(RowRun{run.first, 0})).count += run.count;
  });
  return failed_;
}

Winograd::Block Winograd::block_at(int64_t index) const {
  return {tiles_.groups * index / blocking_.blocks, tiles_.groups * (index + 1) / blocking_.blocks};
}

PointMatrices Winograd::inputs_at(float* data) const {
  return {data, row_pitch_, input_pitch_, chunk_, form_.points * input_pitch_};
}

void Winograd::transform_part(int64_t panel, int64_t chunk, int part, float* to) const {
  form_.transform_weights(panel, chunk * chunk_, std::min(chunk_, form_.depth - chunk * chunk_), part,
                          {to, form_.weights.width, weight_pitch_});
}

void Winograd::run_by_blocks(const ScratchMemory& scratch) const {
  const int64_t panels = form_.weights.count, slices = blocking_.slices, parts = form_.parts;
  float* const weights = weights_.in(scratch);  // [panel][chunk][point][step][column]
  pool_.run(panels * chunks_ * parts, [&](int64_t task, int) {
    transform_part(task / parts / chunks_, task / parts % chunks_, static_cast<int>(task % parts),
                   weights + task * (form_.points / parts) * weight_pitch_);
  });
  for (int thread = 0; thread < std::min<int64_t>(pool_.threads(), blocking_.tasks); ++thread)
    *transformed_.in(scratch, thread) = -1;
  pool_.run(blocking_.tasks, [&](int64_t task, int thread) {
    const Block block = block_at(task / slices);
    const int64_t slice = task % slices, end_panel = panels * (slice + 1) / slices;
    float *const inputs = inputs_.in(scratch, thread), *const sums = sums_.in(scratch, thread);
    bool* const passed = own_passed_.in(scratch, thread);
    if (std::exchange(*transformed_.in(scratch, thread), task / slices) != task / slices) {
      form_.transform_inputs(geometry_, block.first, block.end, zeros_, lines_.in(scratch, thread),
                             inputs_at(inputs), passed);
    }
    if (slice == 0) std::copy_n(passed, block.end - block.first, passed_.in(scratch) + block.first);
    if (std::count(passed, passed + block.end - block.first, true) == 0) return;

    for (int64_t first = panels * slice / slices, end = 0; first < end_panel; first = end) {
      end = std::min(first + span_, end_panel);
      const auto at = [&](int64_t index, int point) {
        return weights + (index * form_.points + point) * weight_pitch_;
      };
      // A batch's inputs stay in L1 for all the panels, and each product fetches the weights of the next.
      for (int point = 0; point < form_.points; point += form_.batch) {
        for (int64_t index = first * chunks_; index < end * chunks_; ++index) {
          const float* next = index + 1 < end * chunks_            ? at(index + 1, point)
                              : point + form_.batch < form_.points ? at(first * chunks_, point + form_.batch)
                                                                   : at(index + 1, 0);
          multiply(block, inputs, index / chunks_, index % chunks_, point, at(index, point),
                   sums + (index / chunks_ - first) * form_.weights.width, next);
        }
      }
      finish(block, sums, first, end, results_.in(scratch, thread));
    }
  });
}

void Winograd::run_by_panels(const ScratchMemory& scratch, Block block) const {
  float* const inputs = inputs_.in(scratch);
  bool* const passed = passed_.in(scratch) + block.first;
  pool_.split(
      block.end - block.first, divide_up(kGrainSteps, form_.depth), [&](int64_t begin, int64_t end, int) {
        form_.transform_inputs(geometry_, block.first + begin, block.first + end, zeros_, nullptr,
                               inputs_at(inputs + begin * tiles_.per_group * row_pitch_), passed + begin);
      });
  if (std::count(passed, passed + block.end - block.first, true) == 0) return;

  const Panels& packed = form_.weights;
  const int64_t slices = blocking_.slices;
  const int part_points = form_.points / form_.parts;
  pool_.run(blocking_.tasks, [&](int64_t task, int thread) {
    const int64_t panel = task / slices;
    float *const weights = weights_.in(scratch, thread), *const sums =
                                                             sums_.in(scratch, slices == 1 ? thread : panel);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const std::byte* next = chunk + 1 < chunks_
                                  ? packed.at(0, panel) + (chunk + 1) * chunk_ * packed.step_bytes
                                  : packed.at(0, panel + 1);
      for (auto part = static_cast<int>(task % slices); part < form_.parts; part += slices) {
        transform_part(panel, chunk, part, weights);
        for (int i = 0, point = part * part_points; i < part_points; i += form_.batch, point += form_.batch)
          multiply(block, inputs, panel, chunk, point, weights + i * weight_pitch_, sums, next);
      }
    }
    if (slices == 1) finish(block, sums, panel, panel + 1, results_.in(scratch, thread));
  });
  pool_.run(slices == 1 ? 0 : packed.count, [&](int64_t panel, int thread) {
    finish(block, sums_.in(scratch, panel), panel, panel + 1, results_.in(scratch, thread));
  });
}

void Winograd::multiply(Block block, const float* inputs, int64_t panel, int64_t chunk, int first_point,
                        const float* weights, float* sums, const void* upcoming) const {
  const int64_t width = form_.weights.width, lanes = form_.types.loop->lanes;
  form_.types.loop->multiply({.a = inputs + (chunk * form_.points + first_point) * input_pitch_,
                              .a_pitch = row_pitch_ * kStep,
                              .b = weights,
                              .b_pitch = width * kStep,
                              .panel_vectors = static_cast<int>(width / lanes),
                              .c = sums + first_point * sum_pitch_,
                              .c_pitch = span_ * width * kStep,
                              .rows = (block.end - block.first) * tiles_.per_group,
                              .columns = std::min(width, round_up(geometry_.filters, lanes) - panel * width),
                              .depth = std::min(chunk_, form_.depth - chunk * chunk_),
                              .accumulates = chunk > 0,
                              .upcoming = upcoming,
                              .upcoming_bytes = upcoming_bytes_,
                              .products = form_.batch,
                              .a_step = input_pitch_ * kStep,
                              .b_step = weight_pitch_ * kStep,
                              .c_step = sum_pitch_ * kStep,
                              .upcoming_offsets = &upcoming_offsets_[first_point]});
}

void Winograd::finish(Block block, float* sums, int64_t panel, int64_t end_panel, float* buffer) const {
  const int64_t width = form_.weights.width;
  form_.transform_outputs(geometry_, block.first, block.end, {sums, span_ * width, sum_pitch_}, panel * width,
                          std::min(end_panel * width, geometry_.filters) - panel * width, epilogue_, buffer);
}

}  // namespace sardonyx::cpu
