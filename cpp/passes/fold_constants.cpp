// Computes once what depends on constants alone. Results are known by a digest of how they are computed, so
// a later plan finds them without redoing the steps in between, which are never kept.
#include <algorithm>

#include "ir/fused/recurrent.h"
#include "passes/matching.h"
#include "passes/passes.h"

namespace sardonyx::passes {

using namespace ir;

namespace {

// A result may be twice the size of its sources (a 16-bit weight as float32), or this large (index tables,
// masks). Anything larger is computed in each run, so that loading never builds a huge tensor.
constexpr int64_t kGrowth = 2;
constexpr int64_t kFreeBytes = int64_t{8} << 20;
// Past a small table, one-byte elements are quantized weights. They get no free allowance, and become floats
// only for a kernel that cannot read codes.
constexpr int64_t kLargestByteTable = 4096;

struct Foldable {
  std::string key;  // empty: not constant
  int64_t source_bytes = 0;
  bool quantized = false;
};

int64_t bytes_of(const Storage& storage) { return product(storage.shape).hint() * size_of(storage.dtype); }

std::string digest(const std::string& text) {
  const std::hash<std::string> hash;
  return cat(hash(text), ".", hash(cat(text.size(), "/", text)));
}

bool is_static(const Node& node) {
  bool all = std::all_of(node.sizes.begin(), node.sizes.end(), [](Dim size) { return size.is_static(); });
  node.for_each_read([&](Value value) { all = all && ir::is_static(value); });
  for (const Value output : node.outputs) {
    // A string's handle would outlive the constant that holds its text.
    all = all && ir::is_static(output) && product(output.storage().shape).is_static() &&
          output.dtype() != DType::String;
  }
  return all;
}

// By storage: whether it is on its way to be the float weights of a kernel that cannot read codes. Such a
// kernel would pack them again in each run, which can cost ten times its arithmetic.
std::vector<bool> find_packed(const Graph& graph) {
  std::vector<bool> varies(graph.storage_count()), packed(graph.storage_count());
  for (const Node* node : graph.nodes()) {
    node->for_each_read([&](Value value) {
      if (!varies[value.storage().id] && value.storage().kind != Storage::Kind::Input) return;
      for (const Storage* result : node->written()) varies[result->id] = true;
    });
  }
  for (size_t i = graph.nodes().size(); i-- > 0;) {
    const Node* node = graph.nodes()[i];
    if (node->as<Conv>() || node->as<Recurrent>()) {
      const Storage& weights = node->inputs[1].storage();
      if (is_float(weights.dtype) && !varies[weights.id]) packed[weights.id] = true;
    } else if ((node->as<Map>() || node->as<Copy>()) && packed[node->outputs[0].storage().id]) {
      node->for_each_read([&](Value value) { packed[value.storage().id] = true; });
    }
  }
  return packed;
}

// By storage.
std::vector<Foldable> find_foldable(const Graph& graph) {
  std::vector<Foldable> facts(graph.storage_count());
  for (size_t id = 0; id < facts.size(); ++id) {
    const Storage& storage = graph.storage(id);
    if (storage.kind == Storage::Kind::Index) facts[id].key = "index";
    if (!storage.constant) continue;
    const bool is_narrow = size_of(storage.dtype) == 1 && storage.dtype != DType::Bool;
    facts[id] = {storage.constant->key(), bytes_of(storage),
                 is_narrow && bytes_of(storage) > kLargestByteTable};
  }
  const std::vector<bool> packed = find_packed(graph);
  for (const Node* node : graph.nodes()) {
    bool foldable = node->primitive->is_pure();
    Foldable sources;
    node->for_each_read([&](Value value) {
      const Foldable& fact = facts[value.storage().id];
      foldable = foldable && !fact.key.empty();
      sources.source_bytes += fact.source_bytes;
      sources.quantized |= fact.quantized;
    });
    if (!foldable || !is_static(*node)) continue;

    const std::vector<Storage*> results = node->written();
    int64_t bytes = 0;
    for (const Storage* result : results) bytes += bytes_of(*result);
    // Sums of quantized weights, such as zero-point corrections, are small and no longer weights.
    const bool quantized = sources.quantized && bytes >= sources.source_bytes / 2;
    const bool dequantizes = quantized && is_float(results[0]->dtype) && size_of(results[0]->dtype) > 1;
    const bool is_packed = quantized && packed[results[0]->id];
    const int64_t growth = is_packed ? std::max<int64_t>(size_of(results[0]->dtype), kGrowth) : kGrowth;
    if (dequantizes && !is_packed) continue;
    if (bytes > std::max(growth * sources.source_bytes, quantized && !is_packed ? 0 : kFreeBytes)) continue;

    const std::string key =
        digest(signature_of(*node, [&](const Storage& storage) { return facts[storage.id].key; }));
    for (size_t i = 0; i < results.size(); ++i) {
      facts[results[i]->id] = {cat(key, ".", i), std::min(sources.source_bytes, bytes), quantized};
      if (dequantizes) facts[results[i]->id] = {cat(key, ".", i), bytes};  // a weight like any other
    }
  }
  return facts;
}

void make_constant(Storage& storage, std::shared_ptr<const ir::Constant> constant) {
  storage.kind = Storage::Kind::Constant;
  storage.constant = std::move(constant);
}

}  // namespace

void fold_constants(Graph& graph, Folder& folder) {
  const std::vector<Foldable> facts = find_foldable(graph);
  const auto key_of = [&](const Storage* storage) -> const std::string& { return facts[storage->id].key; };
  std::erase_if(folder.results, [](const auto& entry) { return entry.second.expired(); });

  // From the end, so that a result that is found takes the steps to it away.
  graph.sweep_backwards([&](const Node& node) {
    const std::vector<Storage*> results = node.written();
    if (key_of(results[0]).empty()) return;
    std::vector<std::shared_ptr<const ir::Constant>> found;
    for (const Storage* result : results) {
      const auto entry = folder.results.find(key_of(result));
      if (auto constant = entry == folder.results.end() ? nullptr : entry->second.lock())
        found.push_back(constant);
    }
    if (found.size() < results.size()) return graph.erase_if_unread(node);
    for (size_t i = 0; i < results.size(); ++i) make_constant(*results[i], found[i]);
    graph.erase(node);
  });

  graph.sweep([&](const Node& node) {
    const std::vector<Storage*> results = node.written();
    if (key_of(results[0]).empty()) return;
    std::vector<Tensor> contents = folder.evaluate(node);
    for (size_t i = 0; i < results.size(); ++i) {
      make_constant(*results[i], std::make_shared<ir::Constant>(std::move(contents[i])));
      folder.results[key_of(results[i])] = results[i]->constant;
    }
    graph.erase(node);
    node.for_each_read([](Value value) {
      if (value.storage().reads.empty()) value.storage().constant.reset();
    });
  });
}

}  // namespace sardonyx::passes
