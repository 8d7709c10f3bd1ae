#include "targets/cpu/gemm/blocking.h"

#include <cmath>

#include "targets/cpu/gemm/microkernel.h"
#include "targets/cpu/nest.h"

namespace sardonyx::cpu {
namespace {

// Multiply-adds that are worth handing to another thread: about three microseconds.
constexpr double kGrainProducts = 128 << 10;
// Reading an element of B from memory costs about as much as multiplying it by so many rows.
constexpr int64_t kRowsPerRead = 6;
// Small tasks even out threads that are disturbed.
constexpr int64_t kBlocksPerThread = 16;
// But a panel of codes is a short stream from memory, so a single row takes at least so many at a time.
constexpr double kStreamedCodes = 256 << 10, kFewestBlocksPerThread = 2;
// A block of A must be tall enough to pay for fetching B again.
constexpr int64_t kFewestBlockRows = 12 * kRowMultiple;
constexpr int64_t kMostScratchBytes = 8 << 20;
constexpr int64_t kFewestInnerRows = 2 * kRowMultiple;
// A large B in place is read along so many rows at once, which the hardware can still prefetch: more of them
// where there are more sums to store in between.
constexpr int64_t kFewestStreams = 8, kMostStreams = 16;
// A product of one row takes this many panels at once.
constexpr int64_t kFlatPanels = 4;
// The microkernels' unrolling and a word of 4-bit codes both divide this.
constexpr int64_t kStepMultiple = 8;

}  // namespace

Blocking::Blocking(const GemmProblem& problem, const Caches& caches, int threads)
    : steps(divide_up(problem.shape.depth, problem.kr)),
      panels(divide_up(problem.shape.columns, problem.panel_width)),
      is_small(problem.access == Access::InPlace && stays_in_l1(problem.b_bytes, caches)) {
  share_out(problem, caches, threads);
  fit_caches(problem, caches);
}

void Blocking::share_out(const GemmProblem& problem, const Caches& caches, int threads) {
  const GemmShape& shape = problem.shape;
  const int64_t rows = shape.rows, all_panels = shape.groups * panels;
  const double elements =
      static_cast<double>(all_panels * problem.panel_width) * static_cast<double>(shape.segments * steps + 8);
  const double work = static_cast<double>(shape.batches * (rows + kRowsPerRead)) * elements;
  const double streams = std::floor(static_cast<double>(shape.batches) * elements / kStreamedCodes / threads);
  const bool streams_codes = rows == 1 && problem.access == Access::Decoded;
  const double each = streams_codes ? std::clamp<double>(streams, kFewestBlocksPerThread, kBlocksPerThread)
                                    : kBlocksPerThread;
  const double most_tasks = threads == 1 ? 1 : each * threads;
  const auto wanted = static_cast<int64_t>(std::clamp(work / kGrainProducts, 1.0, most_tasks));
  const int64_t wanted_each = divide_up(wanted, shape.batches);

  // The output and the residual are then walked in order.
  const int64_t row_bytes = shape.segments * steps * problem.sum_bytes;
  is_resident = is_small || (problem.access == Access::Packed &&
                             row_bytes * all_panels * problem.panel_width <= caches.l2 * 5 / 16);
  // A block of A takes half of L2.
  int64_t most_rows = std::max(caches.l2 / 2 / std::max<int64_t>(row_bytes, kAlignment), kFewestBlockRows);
  most_rows = std::min(most_rows, kMostScratchBytes / std::max<int64_t>(problem.scratch_per_row, 1) + 1);
  // Threads that take rows keep them in their own caches, from one layer to the next.
  int64_t fewest_rows = is_resident || all_panels < wanted_each ? kFewestInnerRows : kFewestBlockRows;
  if (shape.batches * all_panels * (rows / fewest_rows) < threads) fewest_rows = kRowMultiple;
  const int64_t by_rows = is_resident ? wanted_each : divide_up(wanted_each, all_panels);
  row_blocks = std::max(divide_up(rows, most_rows), std::min(by_rows, rows / fewest_rows));
  // Each thread gets as many, unless the panels can even that out.
  if (row_blocks > 1 && wanted_each > 1 && 2 * row_blocks >= threads)
    row_blocks = round_up(row_blocks, threads);
  mc = std::min(rows, round_up(divide_up(rows, row_blocks), kRowMultiple));
  row_blocks = divide_up(rows, mc);

  const int64_t by_columns =
      is_resident && row_blocks >= 2 * threads ? 1 : divide_up(wanted_each, row_blocks);
  nc = divide_up(all_panels, by_columns);
  if (rows <= 2 && problem.access != Access::Decoded &&
      all_panels >= kFlatPanels * std::min<int64_t>(by_columns, threads))
    nc = round_up(nc, kFlatPanels);
  if (problem.access == Access::InPlace && !is_small)
    nc = divide_up(all_panels, std::min<int64_t>(by_columns, threads));
  column_blocks = divide_up(all_panels, nc);
  blocks = shape.batches * row_blocks * column_blocks;
  blocks_per_task = std::max<int64_t>(1, shape.batches / wanted);
}

void Blocking::fit_caches(const GemmProblem& problem, const Caches& caches) {
  const GemmShape& shape = problem.shape;
  const Access access = problem.access;
  const int64_t step_bytes = problem.panel_width * problem.sum_bytes;
  // A block of a panel fits in L2 together with the next. One that is packed or widened on the way is
  // smaller, since its source passes through the cache too.
  int64_t most_steps =
      (access == Access::Packed ? std::min(caches.l2 * 3 / 8, caches.l1 * 6) : caches.l1 * 3 / 2) /
      step_bytes;
  // Short rows are one stream, so as many of them go together as stay in L1.
  if (access == Access::InPlace && !is_small) {
    most_steps = std::max(std::clamp(2 * shape.rows, kFewestStreams, kMostStreams),
                          round_down(caches.l1 / 2 * steps / problem.b_bytes, kFewestStreams));
  }
  // A single tile reads each block once, so it gains nothing from blocks.
  if ((access == Access::Packed && shape.rows <= 2) || access == Access::Dots || access == Access::Decoded)
    most_steps = shape.segments * steps;
  most_steps = std::max<int64_t>(most_steps, 1);
  kc = steps <= most_steps ? steps : divide_up(steps, divide_up(steps, most_steps));
  if (kc < steps) kc = round_up(kc, access == Access::InPlace ? kFewestStreams : kStepMultiple);
  kc_segments = shape.segments;
  if (shape.segments > 1 && shape.segments * steps > most_steps)
    kc_segments =
        divide_up(shape.segments, divide_up(shape.segments, std::max<int64_t>(most_steps / steps, 1)));

  // The rows that cross a resident B, and the sums that wait for the epilogue, take half of L1.
  const int64_t room = caches.l1 / 2;
  const int64_t row_bytes = (shape.segments * steps + shape.groups * shape.columns) * problem.sum_bytes;
  inner_rows = mc;
  if (is_resident && shape.groups * panels > 1)
    inner_rows = std::min(mc, std::max(round_down(room / row_bytes, kFewestInnerRows), kFewestInnerRows));
  inner_panels = std::min(nc, panels);
  if (!problem.stores_directly || access == Access::InPlace) {
    inner_rows = std::min(inner_rows, 2 * kFewestBlockRows);
    // Quantized products have narrow panels and long epilogues, which are quicker on long rows.
    const int64_t fewest = problem.kr > 1 ? kFlatPanels : 2, fitting = room / (inner_rows * step_bytes);
    inner_panels = std::min(
        inner_panels, fitting > kFlatPanels ? round_down(fitting, kFlatPanels) : std::max(fitting, fewest));
  }
  if (access == Access::Packed && (kc < steps || kc_segments < shape.segments)) inner_panels = 1;
}

}  // namespace sardonyx::cpu
