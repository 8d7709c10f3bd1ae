// The keys are cut into spans, by their number alone. Each span has a softmax of its own, without the
// division, and a row's spans are then merged with the weights that their largest scores give them.
#include "targets/cpu/attention_decoding.h"

#include <cmath>

#include "ir/fused/attention.h"
#include "targets/cpu/matmul/factors.h"

namespace sardonyx::cpu {
namespace {

// With more queries for each key head, it pays to transpose the keys for a matrix product.
constexpr int64_t kFewQueries = 8;
// Short enough to share out a context of a few hundred tokens, and long enough that merging costs little.
constexpr int64_t kSpanKeys = 64;
// The multiply-adds that are worth handing to another thread, counting a load as so many rows.
constexpr int64_t kGrain = 1 << 16;
constexpr int64_t kRowsPerRead = 4;
constexpr int64_t kFloat = sizeof(float);

std::byte* bytes(float* data) { return reinterpret_cast<std::byte*>(data); }

}  // namespace

class DecodingAttention::Run {
 public:
  Run(const DecodingAttention& kernel, const Launch& launch)
      : kernel_(kernel),
        launch_(launch),
        query_(launch.inputs[0]),
        key_(launch.inputs[1]),
        value_(launch.inputs[2]),
        queries_(query_.shape[2]),
        depth_(query_.shape[3]),
        width_(value_.shape[3]),
        padded_depth_(round_up(depth_, kernel.loops_.lanes)),
        padded_width_(round_up(width_, kernel.loops_.lanes)),
        groups_(key_.shape[1]),
        sharing_(query_.shape[1] / groups_),
        rows_(sharing_ * queries_),
        keys_(std::min(std::max<int64_t>(seen_by(queries_ - 1), 1), key_.shape[2])),
        spans_(divide_up(keys_, kSpanKeys)),
        span_keys_(spans_ ? std::min(round_up(divide_up(keys_, spans_), kernel.loops_.lanes), kSpanKeys) : 0),
        bundle_(is_interleaved(key_) && is_interleaved(value_) ? groups_ : 1),
        bundles_(groups_ / bundle_),
        tasks_(query_.shape[0] * spans_ * bundles_) {}

  void operator()(const Epilogue& epilogue, Stream& stream) {
    const int64_t rows = bundle_ * rows_;
    partials_ = reinterpret_cast<float*>(stream.shared_scratch(tasks_ * rows * partial_pitch() * kFloat));
    const Scratch scratch = stream.thread_scratch(
        ((rows + 1) * kSpanKeys + rows * padded_depth_ + kSpanKeys * std::max(padded_depth_, padded_width_)) *
        kFloat);
    const int64_t span_cost = (rows + bundle_ * kRowsPerRead) * span_keys_ * (depth_ + width_) + 1;
    stream.pool().split(tasks_, divide_up(kGrain, span_cost), [&](int64_t begin, int64_t end, int thread) {
      for (int64_t task = begin; task < end; ++task) attend(task, scratch.of<float>(thread));
    });
    const int64_t merge_cost = rows_ * (spans_ + kRowsPerRead) * width_;
    stream.pool().split(query_.shape[0] * groups_, divide_up(kGrain, merge_cost),
                        [&](int64_t begin, int64_t end, int thread) {
                          for (int64_t row = begin * rows_; row < end * rows_; ++row)
                            merge(row, scratch.of<float>(thread), epilogue);
                        });
  }

 private:
  // Some keys of a bundle of key heads, from `group` on.
  struct Span {
    int64_t batch, group, first, count;
  };

  // A span leaves, for each row: its weighted values, its largest score, and the sum of its weights.
  int64_t partial_pitch() const { return padded_width_ + kernel_.loops_.lanes; }
  float* partial(int64_t batch, int64_t span, int64_t row) const {
    return partials_ + ((batch * spans_ + span) * groups_ * rows_ + row) * partial_pitch();
  }

  // How many keys, from the first, the causal rule lets a query see.
  int64_t seen_by(int64_t query) const {
    return launch_.sizes.empty() ? kMaxElements
                                 : query + 1 + std::clamp(launch_.sizes[0], -kMaxElements, kMaxElements);
  }

  Span span_at(int64_t task) const {
    const int64_t first = task % spans_ * span_keys_;
    return {task / spans_ / bundles_, task / spans_ % bundles_ * bundle_, first,
            std::min(span_keys_, keys_ - first)};
  }

  // Whether each token's heads lie together, as in a cache that grows in place. They are then read together.
  bool is_interleaved(const Argument& cache) const {
    return loops_in_place(cache) && cache.strides[1] < cache.strides[2];
  }

  // The loops that read this cache where it lies, or null.
  const DecodingLoops* loops_in_place(const Argument& cache) const {
    const AttentionLoops& all = kernel_.loops_;
    const DecodingLoops* loops = cache.dtype == DType::Float32    ? &all.float32
                                 : cache.dtype == DType::BFloat16 ? &all.bfloat16
                                 : cache.dtype == DType::Float16  ? &all.float16
                                                                  : nullptr;
    return loops && loops->score && cache.strides[3] == 1 && cache.shape[3] % all.lanes == 0 ? loops
                                                                                             : nullptr;
  }

  // None, if they are not dense.
  CacheRows rows_of(const Argument& cache, const Span& span) const {
    const int64_t size = size_of(cache.dtype);
    const int64_t offset =
        span.batch * cache.strides[0] + span.group * cache.strides[1] + span.first * cache.strides[2];
    return {cache.data + offset * size,
            cache.strides[2] * size,
            cache.shape[3] * size,
            cache.strides[3] == 1 ? span.count : 0,
            bundle_,
            cache.strides[1] * size};
  }

  // A span's keys or values with the loops for them, as padded float32 in the buffer if need be.
  std::pair<const DecodingLoops*, CacheRows> read(const Argument& cache, const Reader& reader,
                                                  const Span& span, float* buffer) const {
    const CacheRows rows = rows_of(cache, span);
    if (const DecodingLoops* loops = loops_in_place(cache)) return {loops, rows};
    const int64_t length = cache.shape[3], padded = round_up(length, kernel_.loops_.lanes);
    if (padded != length) std::fill_n(buffer, span.count * padded, 0.0f);
    if (length > 0)
      reader.copy(rows.data, 0, {cache.strides[2], cache.strides[3]}, span.count, length, bytes(buffer),
                  padded);
    return {&kernel_.loops_.float32, {bytes(buffer), padded * kFloat, padded * kFloat, span.count, 1}};
  }

  void attend(int64_t task, float* scratch) const {
    const Span span = span_at(task);
    const int64_t rows = bundle_ * rows_;
    float* const scores = scratch;
    float* const mask_row = scores + rows * kSpanKeys;
    float* const queries = mask_row + kSpanKeys;
    float* const buffer = queries + rows * padded_depth_;
    float* const sums = partial(span.batch, task % spans_, span.group * rows_);
    read_queries(span, queries);
    const auto [key_loops, keys] = read(key_, kernel_.key_reader_, span, buffer);
    key_loops->score({queries, padded_depth_}, rows_, keys, rows_of(value_, span), {scores, kSpanKeys});
    std::fill_n(sums, rows * partial_pitch(), 0.0f);
    for (int64_t row = 0; row < rows; ++row) {
      apply_masks(span, row, mask_row, scores + row * kSpanKeys);
      kernel_.loops_.exponentiate(scores + row * kSpanKeys, span.count,
                                  sums + row * partial_pitch() + padded_width_);
    }
    const auto [value_loops, values] = read(value_, kernel_.value_reader_, span, buffer);
    value_loops->mix({scores, kSpanKeys}, rows_, values,
                     task + 1 < tasks_ ? rows_of(key_, span_at(task + 1)) : CacheRows(),
                     {sums, partial_pitch()});
  }

  void read_queries(const Span& span, float* queries) const {
    const int64_t elements = bundle_ * rows_ * padded_depth_;
    std::fill_n(queries, elements, 0.0f);
    for (int64_t head = 0; depth_ > 0 && head < bundle_ * sharing_; ++head) {
      kernel_.query_reader_.copy(
          query_.data, span.batch * query_.strides[0] + (span.group * sharing_ + head) * query_.strides[1],
          {query_.strides[2], query_.strides[3]}, queries_, depth_,
          bytes(queries + head * queries_ * padded_depth_), padded_depth_);
    }
    for (float* row = queries; row != queries + elements; row += padded_depth_)
      kernel_.loops_.scale(row, *reinterpret_cast<const float*>(launch_.inputs[3].data), depth_, row);
  }

  void apply_masks(const Span& span, int64_t row, float* buffer, float* scores) const {
    const int64_t head = span.group * sharing_ + row / queries_, query = row % queries_;
    if (const Argument& mask = launch_.inputs[4]; mask.dtype != DType::Undefined) {
      const int64_t offset = span.batch * mask.strides[0] + head * mask.strides[1] + query * mask.strides[2] +
                             span.first * mask.strides[3];
      const void* values =
          kernel_.mask_reader_.read(mask.data, offset, {0, mask.strides[3]}, 1, span.count, bytes(buffer))
              .data;
      mask.dtype == DType::Bool ? kernel_.loops_.hide(static_cast<const int32_t*>(values), span.count, scores)
                                : kernel_.loops_.add(static_cast<const float*>(values), span.count, scores);
    }
    std::fill(scores + std::clamp<int64_t>(seen_by(query) - span.first, 0, span.count), scores + span.count,
              -INFINITY);
  }

  // Zero, but for NaN where a value is not finite.
  void mix_with_zeros(int64_t batch, int64_t group, float* result) const {
    float* const values = result + padded_width_;
    std::fill_n(result, width_, 0.0f);
    for (int64_t key = 0; key < keys_; ++key) {
      const int64_t offset = batch * value_.strides[0] + group * value_.strides[1] + key * value_.strides[2];
      kernel_.value_reader_.copy(value_.data, offset, {0, value_.strides[3]}, 1, width_, bytes(values),
                                 width_);
      for (int64_t i = 0; i < width_; ++i) result[i] += 0 * values[i];
    }
  }

  // `index` counts the rows of all batches and heads.
  void merge(int64_t index, float* result, const Epilogue& epilogue) const {
    const int64_t batch = index / rows_ / groups_, group = index / rows_ % groups_, row = index % rows_;
    const auto part = [&](int64_t span) { return partial(batch, span, group * rows_ + row); };
    float largest = -INFINITY, total = 0;
    for (int64_t span = 0; span < spans_; ++span) largest = std::max(largest, part(span)[padded_width_]);
    std::fill_n(result, width_, 0.0f);
    for (int64_t span = 0; span < spans_; ++span) {
      const float* values = part(span);
      const float weight = std::exp(values[padded_width_] - largest);
      total += weight * values[padded_width_ + 1];
      for (int64_t i = 0; i < width_; ++i) result[i] += weight * values[i];
    }
    if (kernel_.zero_nan_rows_ && std::isnan(total)) {
      mix_with_zeros(batch, group, result);
    } else if (spans_ > 0) {
      kernel_.loops_.scale(result, 1 / total, width_, result);
    }
    const int64_t head = group * sharing_ + row / queries_;
    epilogue.store(result, width_, (batch * queries_ + row % queries_) * query_.shape[1] + head, 1, 0,
                   width_);
  }

  const DecodingAttention& kernel_;
  const Launch& launch_;
  const Argument& query_;
  const Argument& key_;
  const Argument& value_;
  const int64_t queries_, depth_, width_, padded_depth_, padded_width_, groups_;
  const int64_t sharing_;  // query heads for each key head
  const int64_t rows_;     // of a key head: each of its query heads' queries
  const int64_t keys_, spans_, span_keys_;
  const int64_t bundle_;  // key heads in a task
  const int64_t bundles_, tasks_;
  float* partials_ = nullptr;
};

DecodingAttention::DecodingAttention(const ir::Node& node, Isa isa)
    : zero_nan_rows_(node.as<ir::Attention>()->zero_nan_rows),
      query_reader_(node.inputs[0].dtype(), isa),
      key_reader_(node.inputs[1].dtype(), isa),
      value_reader_(node.inputs[2].dtype(), isa),
      mask_reader_(node.inputs[4] ? node.inputs[4].dtype() : DType::Float32, isa),
      loops_(loops<AttentionLoops>(isa)) {}

bool DecodingAttention::suits(const Launch& launch) {
  const Shape& query = launch.inputs[0].shape;
  return query[2] == 1 || query[1] / launch.inputs[1].shape[1] * query[2] <= kFewQueries;
}

void DecodingAttention::run(const Launch& launch, const Epilogue& epilogue, Stream& stream) const {
  Run(*this, launch)(epilogue, stream);
}

}  // namespace sardonyx::cpu
