#include "ops/microsoft/kv_cache.h"

#include <algorithm>

#include "ir/mosaic.h"

namespace sardonyx::ops {
namespace {

// The tokens that a window-sized cache has let go, once it has seen so many. It drops all it can at a time.
Dim evicted_after(Dim tokens, const CacheStep& step) {
  if (step.window == 0) return 0;
  const Dim slack = step.past - step.window + 1;
  return slack * ceil_divide(max(tokens - step.past, 0), slack);
}

}  // namespace

CacheLayout::CacheLayout(const CacheStep& step) : step_(step), keys_(step.total) {
  const bool is_padded = !step.valid.empty();
  if (step.total < step.queries && !(is_padded && step.window > 0)) {
    fail(ErrorKind::Input, "total_sequence_length must be at least the ", step.queries, " new tokens, got ",
         step.total);
  }
  if (step.past < step.window) {
    fail(ErrorKind::Input, "a sliding window cache must have the ", step.window,
         " slots of local_window_size or more, got ", step.past);
  }
  bool is_aligned = !is_padded;
  for (size_t i = 0; i < step.lengths.size(); ++i) {
    const Dim length = step.lengths[i];
    // A first prompt may be padded on the right.
    const Dim valid = is_padded ? step.valid[i] : min(length, step.queries);
    const Dim before = step.appends ? length - valid : length;
    if (length < 1 || length > step.total || (step.window == 0 && before > step.past)) {
      fail(ErrorKind::Input, "seqlens_k must be from 0 to ",
           min(step.total, step.window ? step.total : step.past + length - before) - 1, ", got ", length - 1);
    }
    if (is_padded && (valid < 0 || valid > min(length, step.queries)))
      fail(ErrorKind::Input, "query_seqlens must be from 0 to ", min(length, step.queries), ", got ", valid);
    // Every row of a first prompt starts at 0, and its padding is cached with it.
    is_aligned = is_aligned && (length == step.total || (step.window == 0 && step.total == step.queries));
  }
  const auto add_row = [&](Dim length, Dim valid) {
    const Dim before = step.appends ? length - valid : length, evicted = evicted_after(before, step);
    rows_.push_back(
        {length - valid, evicted, before - evicted, length - evicted, evicted_after(length, step) - evicted});
  };
  if (is_aligned || step.lengths.empty()) {
    add_row(step.total, step.queries);
  } else {
    for (size_t i = 0; i < step.lengths.size(); ++i)
      add_row(step.lengths[i], is_padded ? step.valid[i] : min(step.lengths[i], step.queries));
  }
  if (step.window == 0 && !is_padded) return;
  keys_ = rows_[0].filled;
  for (const Row& row : rows_) keys_ = max(keys_, row.filled);
}

std::optional<Dim> CacheLayout::first_slot() const {
  return rows_.size() == 1 ? std::optional(rows_[0].first_position - rows_[0].evicted) : std::nullopt;
}

bool CacheLayout::has_padded_queries() const {
  return std::ranges::any_of(step_.lengths, [&](Dim length) { return length < step_.queries; });
}

Value CacheLayout::column(Dim Row::*field) const {
  Dims values;
  for (const Row& row : rows_) values.push_back(row.*field);
  return unsqueeze(from_dims(values), 1);
}

Value CacheLayout::first_positions() const { return column(&Row::first_position); }
Value CacheLayout::evicted() const { return column(&Row::evicted); }
Value CacheLayout::lengths() const { return unsqueeze(from_dims(step_.lengths), 1) - evicted(); }

CacheLayout::Updated CacheLayout::update(Value past, Value fresh) const {
  if (!step_.appends) {
    const Value all =
        step_.window == 0 && step_.past < keys_ ? pad(past, Dims(4), {0, 0, keys_ - step_.past, 0}, 0) : past;
    return {all, slice(all, 2, 0, keys_)};
  }
  const Dim slots = step_.window > 0 ? step_.past : max(step_.total, step_.past);
  Dim reach = 0;
  for (const Row& row : rows_) reach = max(reach, row.cached + step_.queries);
  if (step_.window > 0 && reach > slots) {
    const Value staged = write(past, fresh, reach, /*keeps_rest=*/false);
    return {evict(staged), slice(staged, 2, 0, keys_)};
  }
  if (reach > slots)
    fail(ErrorKind::Input, "the cache must have room for ", reach, " tokens with the padding, got ", slots);
  const Value present = write(past, fresh, slots, step_.shares_buffer && step_.past == slots);
  return {present, slice(present, 2, 0, keys_)};
}

// Each row's past, then the new tokens, then zeros or the rest of the past.
Value CacheLayout::write(Value past, Value fresh, Dim slots, bool keeps_rest) const {
  const Dim tokens = fresh.dim(2);
  if (rows_.size() == 1 && rows_[0].cached == past.dim(2) && slots == past.dim(2) + tokens)
    return concat({past, fresh}, 2);
  if (rows_.size() > 1 && !keeps_rest) {
    // One kernel for any number of rows.
    const Value starts = unsqueeze(column(&Row::cached), 2);
    const Value roomy = pad(past, Dims(4), {0, 0, slots - past.dim(2), 0}, 0);
    const Value kept = where(less(unsqueeze(arange(slots), 1), unsqueeze(starts, 3)), roomy, 0);
    const auto by_slot = [](Value cache) { return unsqueeze(swap_axes(cache, 2, 3), 2); };
    return scatter(kept, by_slot, {unsqueeze(starts + arange(tokens), 3)}, fresh);
  }
  // The pieces that stay where they are cost nothing once the past is overwritten in place.
  const Value rest = keeps_rest ? past : zeros({past.dim(0), past.dim(1), slots, past.dim(3)}, past.dtype());
  const Dim together = rows_.size() == 1 ? past.dim(0) : 1;
  std::vector<MosaicPiece> pieces;
  for (int64_t i = 0; i < std::ssize(rows_); ++i) {
    const auto add = [&](Value from, Dim first, Dim count, Dim slot) {
      pieces.push_back({slice(slice(from, 0, i, together), 2, first, count), {i, 0, slot, 0}});
    };
    const Dim start = rows_[i].cached, end = start + tokens;
    add(past, 0, start, 0);
    add(fresh, 0, tokens, start);
    add(rest, end, rest.dim(2) - end, end);
  }
  return mosaic(pieces);
}

// Moves the tokens that stay to the front.
Value CacheLayout::evict(Value staged) const {
  if (rows_.size() == 1) {
    const Dim kept = rows_[0].filled - rows_[0].dropped;
    return pad(slice(staged, 2, rows_[0].dropped, kept), Dims(4), {0, 0, step_.past - kept, 0}, 0);
  }
  const auto by_slot = [](Value x) { return unsqueeze(unsqueeze(x, 1), 3); };
  const Value sources = column(&Row::dropped) + arange(step_.past);
  const Value moved =
      gather(unsqueeze(swap_axes(staged, 2, 3), 2), {by_slot(minimum(sources, staged.dim(2) - 1))});
  return where(by_slot(less(sources, lengths())), moved, 0);
}

}  // namespace sardonyx::ops
