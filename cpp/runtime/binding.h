// A plan at one set of sizes: its formulas evaluated, its commands prepared and its arena laid out. A run
// with the same sizes as the last one reuses all of it, and only sets addresses. With other sizes it redoes
// only what they change, which in a decoding step is little.
#pragma once

#include "runtime/plan.h"

namespace sardonyx::runtime {

struct Binding {
  // Argument::data is this far into a place.
  struct Patch {
    Argument* argument;
    int place;
    int64_t bytes;
  };

  // The one that it serves, so that its commands and recordings meet the same arena again.
  std::weak_ptr<Stream> stream;
  std::vector<std::unique_ptr<Recording>> recordings;  // by stretch of commands between the host's steps

  bool is_complete = false;
  std::vector<Number> symbols;
  std::vector<Number> values;  // by formula
  std::vector<Launch> launches;
  std::vector<bool> is_empty;                      // by launch: it has nothing to write
  std::vector<std::unique_ptr<Command>> commands;  // by launch; null if that is empty, or the host's
  std::vector<Patch> patches;
  std::vector<size_t> first_patch;  // by launch
  std::vector<Shape> export_shapes;

  std::vector<int64_t> bytes;    // by place
  std::vector<int64_t> offsets;  // by place: in the arena, or in `formulas`
  std::vector<passes::Block> blocks;
  int64_t scratch_offset = 0;  // the commands take turns on the arena's end, which so stays in the cache
  size_t slab_pitch = 0;
  int64_t arena_bytes = 0;
  Tensor formulas;  // the elements of every Formula place, on the host
  Tensor formulas_on_target;

  // The formulas that each launch and each place depends on, found when the sizes first change.
  std::vector<std::vector<int>> launch_formulas;
  std::vector<std::vector<int>> place_formulas;

  // Scratch for the run in progress.
  std::vector<Number> next_symbols;
  std::vector<Number> next_values;
  std::vector<std::byte*> addresses;          // by place
  std::vector<std::shared_ptr<Buffer>> held;  // by place

  // Takes on the sizes in `next_symbols`. False, and nothing changes, if a guard fails. Unless it must be
  // `tight`, the arena has room for values that grow.
  bool resize(const Plan& plan, bool tight);
};

// The launch of a node whose sizes are static, given the address of each storage.
Launch static_launch(const ir::Node& node, const std::function<std::byte*(const ir::Storage&)>& address);

}  // namespace sardonyx::runtime
