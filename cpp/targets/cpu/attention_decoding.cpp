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
constexpr int64_t kSpanKeys = 128;
// The next piece is fetched while this one is used. The processor cannot have many more lines on their way.
constexpr int64_t kPieceKeys = 16;
constexpr int64_t kCacheLine = 64;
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
        padded_width_(round_up(width_, kernel.product_.lanes)),
        groups_(key_.shape[1]),
        sharing_(query_.shape[1] / groups_),
        rows_(sharing_ * queries_),
        keys_(std::min(std::max<int64_t>(seen_by(queries_ - 1), 1), key_.shape[2])),
        spans_(divide_up(keys_, kSpanKeys)),
        span_keys_(spans_ ? round_up(divide_up(keys_, spans_), kPieceKeys) : 0),
        tasks_(query_.shape[0] * spans_ * groups_) {}

  void operator()(const Epilogue& epilogue, Stream& stream) {
    partials_ = reinterpret_cast<float*>(stream.shared_scratch(tasks_ * rows_ * partial_pitch() * kFloat));
    const Scratch scratch = stream.thread_scratch(
        ((rows_ + 1) * kSpanKeys + rows_ * depth_ + kPieceKeys * std::max(depth_, padded_width_)) * kFloat);
    const int64_t span_cost = (rows_ + kRowsPerRead) * span_keys_ * (depth_ + width_) + 1;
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
  // Some keys of one key head.
  struct Span {
    int64_t batch, group, first, count;
  };

  // A span leaves, for each row: its weighted values, its largest score, and the sum of its weights.
  int64_t partial_pitch() const { return width_ + 2; }
  float* partial(int64_t task, int64_t row) const {
    return partials_ + (task * rows_ + row) * partial_pitch();
  }

  // How many keys, from the first, the causal rule lets a query see.
  int64_t seen_by(int64_t query) const {
    return launch_.sizes.empty() ? kMaxElements
                                 : query + 1 + std::clamp(launch_.sizes[0], -kMaxElements, kMaxElements);
  }

  // Heads vary fastest, since a cache that grows in place keeps each token's together.
  Span span_at(int64_t task) const {
    const int64_t first = task / groups_ % spans_ * span_keys_;
    return {task / groups_ / spans_, task % groups_, first, std::min(span_keys_, keys_ - first)};
  }

  static int64_t offset_of(const Argument& array, const Span& span, int64_t key) {
    return span.batch * array.strides[0] + span.group * array.strides[1] +
           (span.first + key) * array.strides[2];
  }

  static void prefetch_piece(const Argument& array, const Span& span, int64_t key) {
    if (array.strides[3] != 1) return;
    const int64_t size = size_of(array.dtype), row_bytes = array.shape[3] * size;
    for (const int64_t end = std::min(key + kPieceKeys, span.count); key < end; ++key) {
      const std::byte* row = array.data + offset_of(array, span, key) * size;
      for (int64_t i = 0; i < row_bytes; i += kCacheLine) __builtin_prefetch(row + i);
    }
  }

  void attend(int64_t task, float* scratch) const {
    const Span span = span_at(task);
    float* const scores = scratch;
    float* const mask_row = scores + rows_ * kSpanKeys;
    float* const queries = mask_row + kSpanKeys;
    float* const piece = queries + rows_ * depth_;
    score(span, queries, piece, scores);
    for (int64_t row = 0; row < rows_; ++row) {
      apply_masks(span, row, mask_row, scores + row * kSpanKeys);
      kernel_.loops_.exponentiate(scores + row * kSpanKeys, span.count, partial(task, row) + width_);
    }
    for (int64_t key = 0; key < span.count; key += kPieceKeys) {
      if (key + kPieceKeys < span.count) {
        prefetch_piece(value_, span, key + kPieceKeys);
      } else if (task + 1 < tasks_) {
        prefetch_piece(key_, span_at(task + 1), 0);
      }
      add_values(span, key, scores, piece, partial(task, 0));
    }
  }

  void score(const Span& span, float* queries, float* piece, float* scores) const {
    if (depth_ == 0) return void(std::fill_n(scores, rows_ * kSpanKeys, 0.0f));
    for (int64_t head = 0; head < sharing_; ++head) {
      kernel_.query_reader_.copy(
          query_.data, span.batch * query_.strides[0] + (span.group * sharing_ + head) * query_.strides[1],
          {query_.strides[2], query_.strides[3]}, queries_, depth_, bytes(queries + head * queries_ * depth_),
          depth_);
    }
    kernel_.loops_.scale(queries, *reinterpret_cast<const float*>(launch_.inputs[3].data), rows_ * depth_,
                         queries);
    for (int64_t key = 0; key < span.count; key += kPieceKeys) {
      const int64_t count = std::min(kPieceKeys, span.count - key);
      key + count < span.count ? prefetch_piece(key_, span, key + count) : prefetch_piece(value_, span, 0);
      const Rows keys =
          kernel_.key_reader_.read(key_.data, offset_of(key_, span, key), {key_.strides[2], key_.strides[3]},
                                   count, depth_, bytes(piece));
      for (int64_t row = 0; row < rows_; ++row) {
        kernel_.loops_.dot_keys(queries + row * depth_, static_cast<const float*>(keys.data), keys.pitch,
                                depth_, count, scores + row * kSpanKeys + key);
      }
    }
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

  void add_values(const Span& span, int64_t key, const float* weights, float* piece, float* sums) const {
    const int64_t count = std::min(kPieceKeys, span.count - key), offset = offset_of(value_, span, key);
    // One row needs several panels at once to keep the multipliers busy, and a row-major matrix is panels.
    Product product{.a = weights + key,
                    .a_pitch = kSpanKeys * kFloat,
                    .b = piece,
                    .b_pitch = padded_width_ * kFloat,
                    .panel_pitch = 2 * kFloat * kernel_.product_.lanes,
                    .panel_vectors = 2,
                    .c = sums,
                    .c_pitch = partial_pitch() * kFloat,
                    .rows = rows_,
                    .columns = width_,
                    .depth = count,
                    .accumulates = key > 0};
    if (kernel_.value_reader_.is_direct(value_.strides[3]) && padded_width_ == width_) {
      product.b = value_.data + offset * kFloat;
      product.b_pitch = value_.strides[2] * kFloat;
    } else {
      if (padded_width_ != width_) std::fill_n(piece, count * padded_width_, 0.0f);
      kernel_.value_reader_.copy(value_.data, offset, {value_.strides[2], value_.strides[3]}, count, width_,
                                 bytes(piece), padded_width_);
    }
    kernel_.product_.multiply(product);
  }

  // `index` counts the rows of all batches and heads.
  void merge(int64_t index, float* result, const Epilogue& epilogue) const {
    const int64_t batch = index / rows_ / groups_, group = index / rows_ % groups_, row = index % rows_;
    const auto part = [&](int64_t span) { return partial((batch * spans_ + span) * groups_ + group, row); };
    float largest = -INFINITY, total = 0;
    for (int64_t span = 0; span < spans_; ++span) largest = std::max(largest, part(span)[width_]);
    std::fill_n(result, width_, 0.0f);
    for (int64_t span = 0; span < spans_; ++span) {
      const float* values = part(span);
      const float weight = std::exp(values[width_] - largest);
      total += weight * values[width_ + 1];
      for (int64_t i = 0; i < width_; ++i) result[i] += weight * values[i];
    }
    if (kernel_.zero_nan_rows_ && std::isnan(total)) {
      std::fill_n(result, width_, 0.0f);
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
  const int64_t queries_, depth_, width_, padded_width_, groups_;
  const int64_t sharing_;  // query heads for each key head
  const int64_t rows_;     // of a key head: each of its query heads' queries
  const int64_t keys_, spans_, span_keys_, tasks_;
  float* partials_ = nullptr;
};

DecodingAttention::DecodingAttention(const ir::Node& node, Isa isa)
    : zero_nan_rows_(node.as<ir::Attention>()->zero_nan_rows),
      query_reader_(node.inputs[0].dtype(), isa),
      key_reader_(node.inputs[1].dtype(), isa),
      value_reader_(node.inputs[2].dtype(), isa),
      mask_reader_(node.inputs[4] ? node.inputs[4].dtype() : DType::Float32, isa),
      product_(loops<ProductLoops>(isa).by_arithmetic[static_cast<int>(Arithmetic::Float32)]),
      loops_(loops<AttentionLoops>(isa)) {}

bool DecodingAttention::suits(const Launch& launch) {
  const Shape& query = launch.inputs[0].shape;
  return query[2] == 1 || query[1] / launch.inputs[1].shape[1] * query[2] <= kFewQueries;
}

void DecodingAttention::run(const Launch& launch, const Epilogue& epilogue, Stream& stream) const {
  Run(*this, launch)(epilogue, stream);
}

}  // namespace sardonyx::cpu
