#include "targets/cpu/gemm/gemm.h"

#include "core/error.h"

namespace sardonyx::cpu {

Gemm::Gemm(const GemmShape& shape, const GemmTypes& types, const RowSource& a, const PanelSource& b,
           const Epilogue& epilogue, const Machine& machine, ScratchLayout& layout)
    : shape_(shape),
      types_(types),
      a_(a),
      b_(b),
      epilogue_(epilogue),
      pool_(*machine.pool),
      blocking_({shape, types.kr, types.width, b.access, b.width, b.bytes, a.scratch_per_row(),
                 epilogue.is_direct()},
                machine.caches, machine.threads()),
      threads_(static_cast<int>(std::min<int64_t>(machine.threads(), blocking_.tasks()))),
      // The hardware keeps up with an output that is walked in order, and with the passes after integer sums.
      prefetches_(shape.rows >= kFewRows && is_float(types.sum) &&
                  (!blocking_.is_resident || epilogue.reads_rows())) {
  const bool copies =
      b.access == Access::Widened || b.access == Access::Copied || b.access == Access::InPlace;
  const int64_t step_bytes = b.width * types.width;
  fetched_ = layout.add<Fetched>(1, threads_);
  rows_ = layout.add(blocking_.mc * a.scratch_per_row(), threads_);
  sums_ = layout.add(epilogue.is_direct() ? 0 : blocking_.inner_rows * blocking_.inner_panels * step_bytes,
                     threads_);
  panel_ = layout.add(copies ? round_up(blocking_.kc_segments * blocking_.kc, 8) * step_bytes : 0, threads_);
}

std::string Gemm::describe() const {
  return cat(types_.kr > 1 ? cat(types_.operand, " by ", types_.packed, ", ") : "", "blocks of ",
             blocking_.mc, "x", std::min(blocking_.nc * b_.width, shape_.groups * shape_.columns), "x",
             blocking_.kc_segments * blocking_.kc * types_.kr, epilogue_.describe());
}

void Gemm::run(const ScratchMemory& scratch) const {
  const Blocking& cut = blocking_;
  for (int thread = 0; thread < threads_; ++thread) fetched_.in(scratch, thread)->block = -1;
  pool_.run(cut.tasks(), [&](int64_t task, int thread) {
    Fetched* const fetched = fetched_.in(scratch, thread);
    const int64_t end = std::min(cut.blocks, (task + 1) * cut.blocks_per_task);
    for (int64_t index = task * cut.blocks_per_task; index < end; ++index) {
      const int64_t block = index / cut.column_blocks, batch = block / cut.row_blocks;
      const int64_t first = (block - batch * cut.row_blocks) * cut.mc,
                    count = std::min(cut.mc, shape_.rows - first);
      if (fetched->block != block)
        a_.fetch(batch, first, count, rows_.in(scratch, thread), (new (fetched) Fetched{block, {}})->call);
      const int64_t panel = (index - block * cut.column_blocks) * cut.nc;
      run_block(fetched->call, {batch * shape_.rows + first, count, batch}, panel,
                std::min(panel + cut.nc, shape_.groups * cut.panels),
                {sums_.in(scratch, thread), panel_.in(scratch, thread)});
    }
  });
}

void Gemm::run(std::span<const RowRun> runs, const ScratchMemory& scratch) const {
  const int64_t panels = shape_.groups * blocking_.panels, span = shape_.batches > 1 ? blocking_.nc : 1;
  const int64_t units = std::ssize(runs) * divide_up(panels, span);
  // Only as many threads as the whole product has tasks for have scratch memory.
  const int64_t grain = threads_ < pool_.threads() ? divide_up(units, threads_) : 1;
  pool_.for_each(units, grain, [&](int64_t unit, int thread) {
    const auto [first, count, batch] = runs[unit % std::ssize(runs)];
    for (int64_t done = 0, panel = unit / std::ssize(runs) * span; done < count; done += blocking_.mc) {
      const RowRun block{first + done, std::min(count - done, blocking_.mc), batch};
      GemmCall rows;
      a_.fetch(0, block.first, block.count, rows_.in(scratch, thread), rows);
      run_block(rows, block, panel, std::min(panel + span, panels),
                {sums_.in(scratch, thread), panel_.in(scratch, thread)});
    }
  });
}

void Gemm::run_block(GemmCall rows, RowRun run, int64_t first_panel, int64_t end_panel,
                     const Buffers& buffers) const {
  const Blocking& cut = blocking_;
  const int64_t first_group = first_panel / cut.panels;
  for (int64_t row = run.first, end = row + run.count; row < end; row += rows.rows) {
    rows.rows = std::min(cut.inner_rows, end - row);
    for (int64_t next = first_panel, group = first_group; next < end_panel;) {
      const int64_t panel = next - group * cut.panels, column = panel * b_.width;
      const int64_t count = std::min({cut.inner_panels, end_panel - next, cut.panels - panel});
      run_inner_block(rows, row, {run.batch, group, 0, column},
                      std::min(count * b_.width, shape_.columns - column), buffers);
      next += count;
      group += panel + count == cut.panels;
    }
    if (rows.table) {
      rows.table += rows.rows;
    } else {
      rows.a = static_cast<const std::byte*>(rows.a) + rows.rows * rows.a_pitch;
    }
  }
}

void Gemm::run_inner_block(const GemmCall& rows, int64_t row, PanelSource::Place place, int64_t columns,
                           const Buffers& buffers) const {
  const Blocking& cut = blocking_;
  const int64_t first_column = place.group * shape_.columns + place.column;
  const int64_t leading = b_.access == Access::Decoded ? round_up(columns, b_.width) : columns;
  const Epilogue::Sums sums = epilogue_.sums_at(row, first_column, buffers.sums, leading);
  // Few rows are too shallow to hide a miss, so they fetch for the next few.
  const int64_t row_ahead = row + (cut.is_resident && cut.inner_rows < cut.mc ? cut.inner_rows : 0);
  GemmCall call = rows;
  call.c_pitch = sums.pitch;

  for (int64_t done = 0; done < columns; done += call.columns, place.column += call.columns) {
    // What is copied goes a panel at a time, and so do the last columns of a B that cannot be read past.
    call.columns = columns - done;
    if (b_.access == Access::Copied || b_.access == Access::Widened)
      call.columns = std::min(call.columns, b_.width);
    if (b_.access == Access::InPlace && call.columns > b_.width && call.columns % types_.loop->lanes != 0)
      call.columns = round_down(call.columns, b_.width);
    call.c = sums.data + done * types_.width;

    for (int64_t segment = 0; segment < shape_.segments; segment += cut.kc_segments) {
      int64_t step = 0;
      do {
        call.segments = std::min(cut.kc_segments, shape_.segments - segment);
        call.depth = std::min(cut.kc, cut.steps - step);
        call.accumulates = segment > 0 || step > 0;
        const bool is_last = segment + call.segments == shape_.segments && step + call.depth == cut.steps;
        call.epilogue = is_last ? epilogue_.tile_epilogue(row, first_column + done) : TileEpilogue{};
        call.footprint =
            is_last && prefetches_ ? epilogue_.footprint_at(row_ahead, first_column + done) : Footprint{};
        const int64_t offset = (place.group * cut.steps + step) * types_.width;
        if (rows.table) {
          call.table = rows.table + segment * rows.table_pitch;
          call.table_offset = offset;
        } else {
          call.a = static_cast<const std::byte*>(rows.a) + offset;
        }
        place.step = segment * cut.steps + step;
        b_.multiply(call, place, buffers.panel);
      } while ((step += cut.kc) < cut.steps);
    }
  }
  epilogue_.store(sums, row, rows.rows, first_column, columns);
}

}  // namespace sardonyx::cpu
