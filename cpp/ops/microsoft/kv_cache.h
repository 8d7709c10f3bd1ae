// A key/value cache of GroupQueryAttention's kind: [B, heads, slots, width], with a length for each row of
// the batch, and perhaps with slots to spare or with only a window of the latest tokens.
#pragma once

#include "ops/microsoft/inputs.h"

namespace sardonyx::ops {

struct CacheStep {
  Dim total;     // at least the longest row's tokens, after the step
  Dims lengths;  // each row's tokens, after the step
  Dims valid;    // each row's queries that are not padding; empty if the lengths tell
  Dim queries;
  bool appends = true;  // if not, the past already has the queries' own keys
  Dim past;             // its slots
  int64_t window =
      0;  // if positive, the cache keeps its size, and holds so many of the latest tokens or more
  bool shares_buffer = false;  // the present is the past, overwritten: its spare slots stay as they are
};

// Where the tokens of one step go. The lengths are sizes, so that the usual step is an append and needs no
// mask.
class CacheLayout {
 public:
  explicit CacheLayout(const CacheStep& step);

  struct Updated {
    Value present;
    Value visible;  // [B, heads, keys(), width], which may include what the present has evicted
  };
  Updated update(Value past, Value fresh) const;

  Dim keys() const { return keys_; }
  // If all rows are alike, the slot of the first query.
  std::optional<Dim> first_slot() const;
  // Whether some row has fewer tokens than queries, as in a prompt that is padded on the right.
  bool has_padded_queries() const;
  // int64[B or 1, 1]
  Value first_positions() const;  // of the queries, in the whole sequence
  Value evicted() const;          // the tokens before slot 0
  Value lengths() const;          // in slots

 private:
  struct Row {
    Dim first_position, evicted;
    Dim cached;   // slots of the past that hold tokens
    Dim filled;   // and with the new ones
    Dim dropped;  // of those, by this step
  };

  Value column(Dim Row::*field) const;
  Value write(Value past, Value fresh, Dim slots, bool keeps_rest) const;
  Value evict(Value staged) const;

  CacheStep step_;
  std::vector<Row> rows_;  // one, if all are alike
  Dim keys_;
};

}  // namespace sardonyx::ops
