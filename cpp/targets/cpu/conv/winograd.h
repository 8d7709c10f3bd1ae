// Convolution with fewer multiplications. A tile of outputs comes from a few "points", each of which is a
// matrix product of transformed inputs and transformed weights. A form has the transforms; the driver has the
// loops.
#pragma once

#include "targets/cpu/conv/geometry.h"
#include "targets/cpu/conv/isa/winograd_guard.h"
#include "targets/cpu/gemm/gemm.h"

namespace sardonyx::cpu {

// A form's matrices hold steps of four bytes, which these pitches count: float32, or pairs of int16.
struct PointMatrices {
  float* data;
  int64_t row_pitch;
  int64_t point_pitch;
  int64_t chunk = 0;  // of transformed inputs: steps of depth that lie together
  int64_t chunk_pitch = 0;
};

class WinogradForm {
 public:
  // Tiles come in groups, each of which passes or fails its check as one.
  struct Tiles {
    int64_t groups;
    int64_t per_group;
    int64_t group_pixels;
  };

  WinogradForm(const GemmTypes& types, const Panels& weights) : types(types), weights(weights) {}
  virtual ~WinogradForm() = default;

  virtual std::string name() const = 0;
  // In multiply-adds of the direct algorithm; infinite where it does not apply.
  virtual double cost(const Geometry&) const = 0;
  virtual Tiles tiles_of(const Geometry&) const = 0;

  // One part of the points, for some steps of one panel.
  virtual void transform_weights(int64_t panel, int64_t first_step, int64_t steps, int part,
                                 const PointMatrices& to) const = 0;
  // Of groups [first, end). `zeros` is as long as a pixel, and for a form without chunks `lines` has room for
  // the kernel's.
  virtual void transform_inputs(const Geometry&, int64_t first, int64_t end, const std::byte* zeros,
                                const std::byte** lines, const PointMatrices& to, bool* passed) const = 0;
  // `buffer` has room for these columns of all their pixels.
  virtual void transform_outputs(const Geometry&, int64_t first, int64_t end, const PointMatrices& sums,
                                 int64_t column, int64_t columns, const Epilogue&, float* buffer) const = 0;
  // Calls visit(run) for the output pixels of the groups that did not pass, in order.
  virtual void for_each_failed(const Geometry&, const bool* passed,
                               const std::function<void(RowRun)>& visit) const = 0;

  const GemmTypes& types;
  const Panels& weights;  // as for the direct algorithm
  int points = 0;
  int parts = 1;            // into which the weights' transform divides the points
  int batch = 1;            // points for each call of the microkernel, which reads their weights twice
  int64_t depth = 0;        // of each point's product, in steps
  bool has_chunks = false;  // whether the transforms can take part of the depth
  int64_t span = 1;         // panels that the output transform best takes at once
  TileCheck check{};
};

using WinogradForms = std::vector<std::unique_ptr<WinogradForm>>;
class WinogradGuard;

// F(2) and F(4) on float32, for 3x3 kernels at stride 1.
void add_square_forms(WinogradForms& forms, const GemmTypes& types, const Panels& weights, int64_t channels,
                      const WinogradGuard& guard);
// The same on pairs of int16 of up to 255 in size, as far as they are exact with these weights.
void add_integer_forms(WinogradForms& forms, const GemmTypes& types, const Panels& weights, int64_t channels);
// F(3) to F(6) along the last axis alone, for a kernel of `lines` lines of `taps` taps, over twice the
// stride.
void add_line_forms(WinogradForms& forms, const GemmTypes& types, const Panels& weights, int64_t lines,
                    int64_t taps, int64_t stride, int64_t channels, const WinogradGuard& guard);

// How the work is cut; a pure function of sizes. Either the threads share all the transformed weights, and
// each takes blocks of tiles; or they share one block of transformed tiles after another, and each transforms
// the panels that it takes. Weights are not stored transformed, since late layers would then wait for
// memory.
struct WinogradBlocking {
  struct Problem {
    int points, parts;
    int64_t depth, panels, panel_width, span;
    bool must_share_weights;
    WinogradForm::Tiles tiles;
  };
  WinogradBlocking(const Problem& problem, const Caches& caches, int threads);

  bool shares_weights;
  int64_t blocks;  // of groups
  int64_t slices;  // of a block's work: runs of panels, or else parts of one panel's points
  int64_t tasks;   // at a time
};

// Part of a command.
class Winograd {
 public:
  Winograd(const WinogradForm& form, const Geometry& geometry, const std::byte* zeros,
           const Epilogue& epilogue, const Machine& machine, ScratchLayout& layout);

  // Returns the pixels that failed the check, and must be computed directly.
  std::span<const RowRun> run(const ScratchMemory& scratch);

 private:
  struct Block {
    int64_t first, end;  // groups
  };
  Block block_at(int64_t index) const;
  void transform_part(int64_t panel, int64_t chunk, int part, float* to) const;
  void run_by_blocks(const ScratchMemory& scratch) const;
  void run_by_panels(const ScratchMemory& scratch, Block block) const;
  void multiply(Block block, const float* inputs, int64_t panel, int64_t chunk, int first_point,
                const float* weights, float* sums, const void* upcoming) const;
  void finish(Block block, float* sums, int64_t panel, int64_t end_panel, float* buffer) const;
  PointMatrices inputs_at(float* data) const;

  const WinogradForm& form_;
  const Geometry& geometry_;
  const std::byte* zeros_;
  const Epilogue& epilogue_;
  ThreadPool& pool_;
  WinogradForm::Tiles tiles_;
  WinogradBlocking blocking_;
  int64_t chunk_, chunks_;  // of the depth
  int64_t span_;
  int64_t row_pitch_, input_pitch_, weight_pitch_, sum_pitch_;  // the last three from point to point
  Scratch<float> inputs_, weights_, sums_, results_;
  Scratch<const std::byte*> lines_;
  Scratch<int64_t> transformed_;  // the block whose inputs a thread has
  Scratch<bool> passed_, own_passed_;
  std::vector<int64_t> upcoming_offsets_;  // of the weights that each point's product fetches
  int64_t upcoming_bytes_;
  std::vector<RowRun> failed_;
};

}  // namespace sardonyx::cpu
