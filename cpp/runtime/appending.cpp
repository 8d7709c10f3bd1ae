#include "runtime/appending.h"

#include <algorithm>
#include <atomic>

#include "ir/builder.h"
#include "ir/layout.h"
#include "ir/primitives.h"
#include "ir/rewriting.h"

namespace sardonyx::runtime {
namespace {

using ir::Value;

// The deleter of a buffer with spare room, which is where its state lives.
struct Room {
  std::shared_ptr<Buffer> buffer;
  std::shared_ptr<std::atomic<size_t>> used;
  void operator()(Buffer*) { buffer.reset(); }
};

// The deleter of a buffer that a run may overwrite.
struct Donation {
  std::shared_ptr<Buffer> lender;
  void operator()(Buffer* view) const { delete view; }
};

// The axis along which `result` is a whole input followed by other things, or -1.
int appended_axis(Value result) {
  const ir::Storage& storage = result.storage();
  const ir::Node* node = storage.kind == ir::Storage::Kind::Computed ? storage.producer : nullptr;
  if (!node || !node->as<ir::Copy>() || node->inputs.size() < 2 || !is_real(result.dtype())) return -1;
  const Value old = node->inputs[0];
  const ir::Storage& input = old.storage();
  if (input.kind != ir::Storage::Kind::Input || !ir::is_whole(old) || !same(old.shape(), input.shape))
    return -1;
  if (input.dtype != result.dtype() || old.dtype() != result.dtype() || !same(result.shape(), storage.shape))
    return -1;
  if (!same(node->outputs[0].offset(), 0) || !same(node->outputs[0].strides(), result.strides())) return -1;

  int axis = -1;
  for (int i = 0; i < result.rank(); ++i) {
    if (same(old.dim(i), result.dim(i))) continue;
    if (axis >= 0 || old.dim(i).is_static()) return -1;
    axis = i;
  }
  if (axis < 0) return -1;
  // The other pieces must follow in order, each as wide as the whole, as a concatenation leaves them.
  ir::Dim start = 0;
  for (const Value place : node->outputs) {
    ir::Dims shape = result.shape();
    shape[axis] = place.dim(axis);
    if (!same(place.shape(), shape) || !same(place.offset(), start * result.strides()[axis])) return -1;
    start = start + place.dim(axis);
  }
  return axis;
}

// Moves the result to a storage with `axis` outermost. False if some reader cannot follow it there.
bool relocate(Plan& plan, size_t index, int axis) {
  const Value result = plan.graph.outputs()[index];
  const Value stored = ir::Builder::current().result(result.dtype(), ir::move_axis(result, axis, 0).shape());
  const Value contents = ir::move_axis(stored, 0, axis);
  if (!ir::try_move_readers(result.storage(), contents)) return false;
  plan.graph.redirect({nullptr, static_cast<int>(index)}, contents);

  ir::Node node = *result.storage().producer;
  plan.exports[index].extends = node.inputs[0].storage().input;
  plan.exports[index].grown_axis = axis;
  ir::Dim start = 0;
  for (Value& place : node.outputs) {
    const ir::Dim count = place.dim(axis);
    place = ir::strided(contents, place.shape(), contents.strides(), start * contents.strides()[axis]);
    start = start + count;
  }
  node.inputs.erase(node.inputs.begin());
  node.outputs.erase(node.outputs.begin());
  plan.graph.update(*result.storage().producer, std::move(node));
  return true;
}

// The input that `result` is a copy of, with parts replaced; and the copy without the parts that stay.
// Nothing else may read that input, in this plan or in a later one.
std::optional<std::pair<int, ir::Node>> replacement_of(const Plan& plan, Value result) {
  const ir::Storage& storage = result.storage();
  const ir::Node* node = storage.kind == ir::Storage::Kind::Computed ? storage.producer : nullptr;
  if (!node || !node->as<ir::Copy>() || !is_real(result.dtype()) || storage.has_several_writers) return {};
  const ir::Storage& input = node->inputs[0].storage();
  if (input.kind != ir::Storage::Kind::Input || input.dtype != result.dtype()) return {};
  if (!same(input.shape, result.shape()) || !ir::is_whole(result)) return {};
  const Source source = plan.imports[input.input].source;
  if (source.step >= 0 || std::ranges::find(plan.dead_slots, source.index) == plan.dead_slots.end())
    return {};

  ir::Node rest{.primitive = node->primitive, .origins = node->origins};
  for (size_t i = 0; i < node->inputs.size(); ++i) {
    const Value piece = node->inputs[i], place = node->outputs[i];
    if (&piece.storage() == &input && piece.dtype() == input.dtype &&
        same(piece.strides(), place.strides()) && same(piece.offset(), place.offset()))
      continue;
    rest.inputs.push_back(piece);
    rest.outputs.push_back(place);
  }
  if (rest.inputs.empty() || input.reads.size() != node->inputs.size() - rest.inputs.size()) return {};
  return std::pair(input.input, std::move(rest));
}

bool is_exported_once(const ir::Storage& storage) {
  return storage.reads.size() == 1 || std::next(storage.reads.begin())->node;
}

}  // namespace

bool plan_appending(Plan& plan, bool apply) {
  bool found = false;
  for (size_t i = 0; i < plan.exports.size(); ++i) {
    const Value result = plan.graph.outputs()[i];
    if (!is_exported_once(result.storage())) continue;
    if (const int axis = appended_axis(result); axis >= 0) {
      found |= !apply || relocate(plan, i, axis);
    } else if (auto replacement = replacement_of(plan, result)) {
      found = true;
      if (!apply) continue;
      plan.exports[i].extends = replacement->first;
      plan.exports[i].grown_axis = 0;  // which leaves it row-major
      plan.graph.update(*result.storage().producer, std::move(replacement->second));
    }
  }
  return found;
}

std::shared_ptr<Buffer> with_spare_room(std::shared_ptr<Buffer> buffer, size_t used) {
  Buffer* const pointer = buffer.get();
  return {pointer, Room{std::move(buffer), std::make_shared<std::atomic<size_t>>(used)}};
}

bool has_spare_room(const std::shared_ptr<Buffer>& buffer) {
  return std::get_deleter<Room>(buffer) != nullptr;
}

std::shared_ptr<Buffer> without_spare_room(const std::shared_ptr<Buffer>& buffer) {
  return std::get_deleter<Room>(buffer)->buffer;
}

Tensor donated(Tensor tensor) {
  if (!tensor.is_dense() || tensor.buffer->read_only) return tensor;
  auto* const view = new Buffer{.data = tensor.data, .bytes = tensor.bytes(), .device = tensor.device()};
  tensor.buffer = {view, Donation{tensor.buffer}};
  return tensor;
}

bool claim_growth(const Tensor& tensor, int axis, size_t bytes) {
  if (bytes == tensor.bytes()) return axis == 0 && std::get_deleter<Donation>(tensor.buffer);
  const Room* room = std::get_deleter<Room>(tensor.buffer);
  if (!room || bytes > tensor.buffer->bytes || tensor.data != tensor.buffer->data) return false;
  if (tensor.strides != grown_view(tensor.buffer, tensor.dtype, tensor.shape, axis).strides) return false;
  size_t expected = tensor.bytes();
  return room->used->compare_exchange_strong(expected, bytes);
}

Tensor grown_view(std::shared_ptr<Buffer> buffer, DType dtype, Shape shape, int axis) {
  std::rotate(shape.begin(), shape.begin() + axis, shape.begin() + axis + 1);
  Tensor tensor = Tensor::over(std::move(buffer), dtype, std::move(shape));
  for (Shape* list : {&tensor.shape, &tensor.strides})
    std::rotate(list->begin(), list->begin() + 1, list->begin() + axis + 1);
  return tensor;
}

}  // namespace sardonyx::runtime
