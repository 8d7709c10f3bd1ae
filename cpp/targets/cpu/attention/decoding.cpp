// Attention for few queries. Each span of keys has a softmax of its own, without the division, and a row's
// spans are then merged with the weights that their largest scores give them.
#include <cmath>

#include "core/error.h"
#include "targets/cpu/attention/attention.h"

namespace sardonyx::cpu {
namespace {

// Short enough to share out a context of a few hundred tokens, and long enough that merging costs little.
constexpr int64_t kSpanKeys = 64;
// The multiply-adds that are worth handing to another thread, counting a load as so many rows.
constexpr int64_t kDecodingGrain = 1 << 16, kRowsPerLoad = 4;

class DecodingAttention final : public Command, AttentionSizes {
  using K = AttentionKernel;

 public:
  DecodingAttention(const AttentionKernel& kernel, const Launch& launch)
      : AttentionSizes(launch),
        kernel_(kernel),
        launch_(launch),
        epilogue_(kernel.epilogue, launch, /*in_registers=*/false),
        key_(launch.inputs[K::kKey]),
        value_(launch.inputs[K::kValue]),
        padded_depth_(round_up(depth, kernel.loops.lanes)),
        padded_width_(round_up(width, kernel.loops.lanes)),
        rows_(sharing * queries),
        keys_(std::min(std::max<int64_t>(seen_by(queries - 1), 1), keys)),
        split_(batches, groups, keys_, is_interleaved(key_) && is_interleaved(value_),
               kernel.machine_.threads()),
        span_keys_(keys_ ? std::min(round_up(divide_up(keys_, split_.spans), kernel.loops.lanes), kSpanKeys)
                         : 0) {
    const int64_t rows = split_.bundle * rows_;
    partial_memory_ = layout_.add<float>(split_.tasks * rows * partial_pitch());
    const int64_t to_attend =
        (rows + 1) * kSpanKeys + rows * padded_depth_ + kSpanKeys * std::max(padded_depth_, padded_width_);
    buffers_ = layout_.add<float>(
        std::max(to_attend, partial_pitch() + split_.spans + 1),
        std::min<int64_t>(kernel.machine_.threads(), std::max(split_.tasks, batches * groups)));
  }

  std::string describe() const override {
    return cat("keys in place", launch_.sizes.empty() ? "" : ", causal");
  }

 private:
  void execute(const ScratchMemory& scratch) override {
    ThreadPool& pool = *kernel_.machine_.pool;
    partials_ = partial_memory_.in(scratch);
    const int64_t span_cost = split_.bundle * (rows_ + kRowsPerLoad) * span_keys_ * (depth + width) + 1;
    pool.for_each(split_.tasks, divide_up(kDecodingGrain, span_cost),
                  [&](int64_t task, int thread) { attend(task, buffers_.in(scratch, thread)); });
    const int64_t merge_cost = rows_ * (split_.spans + kRowsPerLoad) * width;
    pool.split(batches * groups, divide_up(kDecodingGrain, merge_cost),
               [&](int64_t begin, int64_t end, int thread) {
                 for (int64_t row = begin * rows_; row < end * rows_; ++row)
                   merge(row, buffers_.in(scratch, thread));
               });
  }

  // Some keys of a bundle of key heads, from `group` on.
  struct Span {
    int64_t batch, group, first, count;
  };

  // A span leaves, for each row: its weighted values, its largest score, and the sum of its weights.
  int64_t partial_pitch() const { return padded_width_ + kernel_.loops.lanes; }
  float* partial(int64_t batch, int64_t span, int64_t row) const {
    return partials_ + ((batch * split_.spans + span) * groups * rows_ + row) * partial_pitch();
  }

  Span span_at(int64_t task) const {
    const int64_t first = task % split_.spans * span_keys_, bundles = groups / split_.bundle;
    return {task / split_.spans / bundles, task / split_.spans % bundles * split_.bundle, first,
            std::min(span_keys_, keys_ - first)};
  }

  // Whether each token's heads lie together, as in a cache that grows in place. They are then read together.
  bool is_interleaved(const Argument& cache) const {
    return loops_in_place(cache) && cache.strides[1] < cache.strides[2];
  }

  // The loops that read this cache where it lies, or null.
  const DecodingLoops* loops_in_place(const Argument& cache) const {
    const AttentionLoops& all = kernel_.loops;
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
    return {cache.data + offset_of(cache, span.batch, span.group, span.first) * size,
            cache.strides[2] * size,
            cache.shape[3] * size,
            cache.strides[3] == 1 ? span.count : 0,
            split_.bundle,
            cache.strides[1] * size};
  }

  // A span's keys or values with the loops for them, as padded float32 in the buffer if need be.
  std::pair<const DecodingLoops*, CacheRows> read(int input, const Span& span, float* buffer) const {
    const Argument& cache = launch_.inputs[input];
    if (const DecodingLoops* loops = loops_in_place(cache)) return {loops, rows_of(cache, span)};
    const int64_t padded = round_up(cache.shape[3], kernel_.loops.lanes),
                  bytes = padded * kernel_.types.width;
    if (padded != cache.shape[3]) std::fill_n(buffer, span.count * padded, 0.0f);
    kernel_.read(launch_, input, offset_of(cache, span.batch, span.group, span.first), span.count, buffer,
                 padded);
    return {&kernel_.loops.float32, {reinterpret_cast<std::byte*>(buffer), bytes, bytes, span.count, 1}};
  }

  void attend(int64_t task, float* scratch) const {
    const Span span = span_at(task);
    const int64_t rows = split_.bundle * rows_;
    float* const scores = scratch;
    float* const mask_row = scores + rows * kSpanKeys;
    float* const query_rows = mask_row + kSpanKeys;
    float* const buffer = query_rows + rows * padded_depth_;
    float* const sums = partial(span.batch, task % split_.spans, span.group * rows_);
    read_queries(span, query_rows);
    const auto [key_loops, key_rows] = read(K::kKey, span, buffer);
    key_loops->score({query_rows, padded_depth_}, rows_, key_rows, rows_of(value_, span),
                     {scores, kSpanKeys});
    std::fill_n(sums, rows * partial_pitch(), 0.0f);
    for (int64_t row = 0; row < rows; ++row) {
      float* const weights = scores + row * kSpanKeys;
      float* const largest_and_sum = sums + row * partial_pitch() + padded_width_;
      apply_masks(span, row, mask_row, weights);
      kernel_.loops.exponentiate(weights, span.count, largest_and_sum);
      // Weights that sum to one cannot make the values overflow.
      if (largest_and_sum[1] > 0) kernel_.loops.scale(weights, 1 / largest_and_sum[1], span.count, weights);
    }
    const auto [value_loops, values] = read(K::kValue, span, buffer);
    value_loops->mix({scores, kSpanKeys}, rows_, values,
                     task + 1 < split_.tasks ? rows_of(key_, span_at(task + 1)) : CacheRows(),
                     {sums, partial_pitch()});
  }

  void read_queries(const Span& span, float* to) const {
    const int64_t elements = split_.bundle * rows_ * padded_depth_;
    std::fill_n(to, elements, 0.0f);
    for (int64_t head = 0; head < split_.bundle * sharing; ++head) {
      kernel_.read(launch_, K::kQuery,
                   offset_of(launch_.inputs[K::kQuery], span.batch, span.group * sharing + head, 0), queries,
                   to + head * queries * padded_depth_, padded_depth_);
    }
    for (float* row = to; row != to + elements; row += padded_depth_)
      kernel_.loops.scale(row, *reinterpret_cast<const float*>(launch_.inputs[K::kScale].data), depth, row);
  }

  void apply_masks(const Span& span, int64_t row, float* buffer, float* scores) const {
    const int64_t head = span.group * sharing + row / queries, query = row % queries;
    kernel_.apply_masks(launch_, K::kBias,
                        {span.batch, head, query, span.first, span.count, seen_by(query) - span.first},
                        buffer, scores);
  }

  // Zero, but for NaN where a value is not finite.
  void mix_with_zeros(int64_t batch, int64_t group, float* result) const {
    float* const values = result + padded_width_;
    std::fill_n(result, width, 0.0f);
    for (int64_t key = 0; key < keys_; ++key) {
      kernel_.read(launch_, K::kValue, offset_of(value_, batch, group, key), 1, values, width);
      for (int64_t i = 0; i < width; ++i) result[i] += 0 * values[i];
    }
  }

  // `index` counts the rows of all batches and heads.
  void merge(int64_t index, float* result) const {
    const int64_t batch = index / rows_ / groups, group = index / rows_ % groups, row = index % rows_;
    const int64_t head = group * sharing + row / queries, spans = split_.spans;
    const float* const parts = partial(batch, 0, group * rows_ + row);
    const int64_t pitch = groups * rows_ * partial_pitch(), bytes = kernel_.types.width;
    float* const weights = result + partial_pitch();
    for (int64_t span = 0; span < spans; ++span) weights[span] = parts[span * pitch + padded_width_];
    weights[spans] = K::sink_of(launch_, head).value_or(-INFINITY);
    float unused[2];
    kernel_.loops.exponentiate(weights, spans + 1, unused);
    float total = weights[spans];
    for (int64_t span = 0; span < spans; ++span)
      total += weights[span] *= parts[span * pitch + padded_width_ + 1];
    if (kernel_.zero_nan_rows && !(total > 0)) {
      mix_with_zeros(batch, group, result);
    } else {
      kernel_.loops.scale(weights, 1 / total, spans, weights);
      std::fill_n(result, padded_width_, 0.0f);
      kernel_.loops.float32.mix(
          {weights, 0}, 1,
          {reinterpret_cast<const std::byte*>(parts), pitch * bytes, padded_width_ * bytes, spans, 1}, {},
          {result, 0});
    }
    epilogue_.store({reinterpret_cast<std::byte*>(result), 0},
                    (batch * queries + row % queries) * heads + head, 1, 0, width);
  }

  const AttentionKernel& kernel_;
  const Launch& launch_;
  Epilogue epilogue_;
  const Argument& key_;
  const Argument& value_;
  int64_t padded_depth_, padded_width_;
  int64_t rows_;  // of a key head: each of its query heads' queries
  int64_t keys_;  // that some query sees
  DecodingSplit split_;
  int64_t span_keys_;
  Scratch<float> partial_memory_, buffers_;
  float* partials_ = nullptr;
};

}  // namespace

DecodingSplit::DecodingSplit(int64_t batches, int64_t groups, int64_t keys, bool is_interleaved, int threads)
    : spans(divide_up(keys, kSpanKeys)), bundle(is_interleaved ? groups : 1) {
  // Heads that lie together are read together, as long as that leaves no thread idle.
  while (bundle > 1 && (groups % bundle != 0 || batches * spans * (groups / bundle) < threads)) --bundle;
  tasks = batches * spans * (groups / bundle);
}

std::unique_ptr<runtime::Command> decoding_attention(const AttentionKernel& kernel, const Launch& launch) {
  return std::make_unique<DecodingAttention>(kernel, launch);
}

}  // namespace sardonyx::cpu
