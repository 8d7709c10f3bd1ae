// Operators that scale, select and encode features.
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "core/strings.h"
#include "ops/elements.h"
#include "ops/ml/common.h"
#include "ops/strings.h"

namespace sardonyx::ops::ml {
namespace {

Results array_feature_extractor(Node& node) {
  const Value x = node.input(0), indices = node.input(1);
  return take(x.rank() == 1 ? unsqueeze(x, 0) : x, reshape(indices, {indices.size()}), -1);
}

Results binarizer(Node& node) {
  const Value x = node.input(0);
  const double threshold = node.real("threshold", 0);
  if (is_float(x.dtype())) return cast(greater(widen(x), threshold), x.dtype());
  // An integer is above a threshold exactly when it is above its floor.
  if (std::abs(threshold) < 0x1p63)
    return cast(greater(cast(x, DType::Int64), std::floor(threshold)), x.dtype());
  return full(x.shape(), threshold < 0, x.dtype());
}

Results feature_vectorizer(Node& node) {
  const auto& widths = node.integers("inputdimensions");
  require(widths.empty() || widths.size() == node.inputs().size(),
          "inputdimensions must have an entry for each of ", node.inputs().size(), " inputs, got ", widths);
  Values parts;
  for (int i = 0; i < std::ssize(node.inputs()); ++i) {
    const Value x = node.input(i);
    const Value rows = cast(as_rows(x.rank() > 2 ? flatten(x, 1, -1) : x), DType::Float32);
    parts.push_back(widths.empty() ? rows : pad(rows, {0, 0}, {0, widths[i] - rows.dim(1)}, 0));
  }
  return concat(parts, 1);
}

// A parameter for each feature, or one for all.
Value per_feature(Value list, Value x, std::string_view name) {
  if (list.dim(0) == 1) return squeeze(list, 0);
  require(x.rank() > 0 && list.dim(0) == x.dim(-1), name, " must have one entry, or one for each feature of ",
          x, ", got ", list.dim(0));
  return list;
}

Results imputer(Node& node) {
  const Value x = node.input(0);
  const Tensor list = one_list_of(node, {"imputed_value_floats", "imputed_value_int64s"});
  require(is_float(list.dtype) == is_float(x.dtype()), "the imputed values must be of the same kind as ", x);
  const Value imputed = cast(per_feature(constant(list), x, "the imputed values"), x.dtype());
  const double real = node.real("replaced_value_float", 0);
  const int64_t whole = node.integer("replaced_value_int64", 0);
  const Value missing = !is_float(x.dtype()) ? equal(cast(x, DType::Int64), whole)
                        : std::isnan(real)   ? is_nan(x)
                                             : equal(x, real);
  return where(missing, imputed, x);
}

// In float64, where no float32's square overflows or vanishes.
Results normalizer(Node& node) {
  const Value x = cast(node.input(0), DType::Float64);
  const auto across = [](Reduction op, Value terms) { return reduce(op, terms, {-1}, true); };
  const int norm = node.choice("norm", {"MAX", "L1", "L2"});
  const Value divisor = norm == 0   ? across(Reduction::Max, x)
                        : norm == 1 ? across(Reduction::Sum, abs(x))
                                    : sqrt(across(Reduction::Sum, x * x));
  return cast(x / where(equal(divisor, 0), 1, divisor), DType::Float32);
}

Results scaler(Node& node) {
  // An integer such as a timestamp would lose its last digits before the offset is taken off.
  Value x = is_integer(node.input(0).dtype()) ? cast(node.input(0), DType::Float64) : real_input(node);
  const auto parameter = [&](std::string_view name) {
    return per_feature(real_constant(node.reals(name), x.dtype()), x, name);
  };
  if (node.has("offset")) x = x - parameter("offset");
  if (node.has("scale")) x = x * parameter("scale");
  return cast(x, DType::Float32);
}

// Equal exactly for equal elements. NaN equals NaN.
int64_t identity_of(const Tensor& tensor, int64_t index) {
  if (tensor.dtype == DType::String) return reinterpret_cast<const int64_t*>(tensor.data)[index];
  const Number number = load_number(tensor.dtype, tensor.data + index * size_of(tensor.dtype));
  if (!is_float(tensor.dtype)) return number.bits;
  return std::isnan(number.real()) ? -1 : Number::of(number.real() + 0.0).bits;
}

// The position of each element among the keys, or the number of keys if it is none of them. Of equal keys
// the last counts.
Value positions_among(const Tensor& keys, Value x, bool must_be_found = false) {
  require(x.dtype() == keys.dtype, "the input must have the keys' type, ", keys.dtype, ", got ", x);
  const auto positions = std::make_shared<std::unordered_map<int64_t, int64_t>>();
  for (int64_t i = 0; i < keys.shape[0]; ++i) (*positions)[identity_of(keys, i)] = i;
  const auto look_up = [keys, positions, must_be_found](Tensors inputs, Tensors outputs, StringPool&) {
    const auto result = outputs[0].elements<int64_t>();
    for (int64_t i = 0; i < std::ssize(result); ++i) {
      const int64_t identity = identity_of(inputs[0], i);
      const auto found = positions->find(identity);
      if (found == positions->end() && must_be_found) {
        fail(ErrorKind::Input, "expected one of the categories, got '",
             keys.dtype == DType::String ? to_text(text_of(identity)) : to_text(identity), "'");
      }
      result[i] = found == positions->end() ? keys.shape[0] : found->second;
    }
  };
  return on_host("LookUp", {x}, {{DType::Int64, x.shape()}}, look_up)[0];
}

Value default_label(const Node& node, DType dtype) {
  const std::string text = node.text("default_string", "_Unused");
  const int64_t whole = node.integer("default_int64", -1);
  const double real = node.real("default_float", -0.0);
  if (node.has("default_tensor")) {
    const Value given = only_element(constant(node.tensor("default_tensor")), "default_tensor");
    require(given.dtype() == dtype, "default_tensor must have the values' type, ", dtype, ", got ", given);
    return given;
  }
  if (dtype == DType::String) return constant(Tensor::of_strings({}, {text}));
  return is_float(dtype) ? scalar(real, dtype) : cast(scalar(Dim(whole)), dtype);
}

Value translated(const Node& node, const Tensor& keys, const Tensor& values) {
  require(keys.shape == values.shape, "expected a value for each of ", keys.size(), " keys, got ",
          values.size());
  const Value choices = concat({constant(values), unsqueeze(default_label(node, values.dtype), 0)}, 0);
  return take(choices, positions_among(keys, node.input(0)), 0);
}

// From strings to integers or back, whichever the input asks for.
Value translated_either_way(const Node& node, const Tensor& strings, const Tensor& integers) {
  const bool from_text = node.input(0).dtype() == DType::String;
  return translated(node, from_text ? strings : integers, from_text ? integers : strings);
}

Results category_mapper(Node& node) {
  return translated_either_way(node, list_attribute(node, "cats_strings"),
                               list_attribute(node, "cats_int64s"));
}

Results label_encoder(Node& node) {
  if (node.version() >= 2) {
    return translated(
        node, one_list_of(node, {"keys_int64s", "keys_floats", "keys_strings", "keys_tensor"}),
        one_list_of(node, {"values_int64s", "values_floats", "values_strings", "values_tensor"}));
  }
  const Tensor classes = list_attribute(node, "classes_strings");
  Shape numbers(classes.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  return translated_either_way(node, classes, Tensor::of(DType::Int64, classes.shape, numbers));
}

Results one_hot_encoder(Node& node) {
  const Value x = node.input(0);
  const Tensor categories = one_list_of(node, {"cats_int64s", "cats_strings"});
  // NaN is no category, but Cast would make it 0.
  const Value known = is_float(x.dtype()) ? where(is_nan(x), -INFINITY, x) : x;
  const Value keys = x.dtype() == DType::String ? x : cast(known, DType::Int64);
  const Value position = positions_among(categories, keys, !node.flag("zeros", true));
  return cast(equal(unsqueeze(position, -1), arange(categories.size())), DType::Float32);
}

Results zip_map(Node& node) {
  const Value scores = cast(as_rows(node.input(0)), DType::Float32);
  const Tensor labels = one_list_of(node, {"classlabels_int64s", "classlabels_strings"});
  require(scores.dim(1) == labels.size(), "expected a score for each of ", labels.size(), " labels, got ",
          scores);
  return node.step("ZipMap", {scores}, [labels](std::span<const Object> inputs, Run& run) {
    const Tensor rows = run.to_host(inputs[0].tensor());
    Dictionary map(labels, {rows.dtype, {rows.size()}, {1}, rows.data, rows.buffer});
    std::vector<Object> maps;
    maps.reserve(rows.shape[0]);
    for (; map.row < rows.shape[0]; ++map.row) maps.emplace_back(map);
    return std::vector<Object>{Sequence(DType::Undefined, std::move(maps))};
  });
}

// The keys and the values of the input map.
Values entries(const Node& node) {
  return node.step("MapEntries", {node.input(0)}, [](std::span<const Object> inputs, Run&) {
    return std::vector<Object>{inputs[0].map().keys(), inputs[0].map().values()};
  });
}

// [1, width], with the values at their positions. Those at `width` are dropped.
Value spread_out(Value values, Value positions, Dim width, Value fill) {
  const Value row = scatter(broadcast_to(fill, {width + 1}), std::identity(), {positions}, values);
  return unsqueeze(slice(row, 0, 0, width), 0);
}

// Both map operators give a batch of one row, which is what converters build on.
Results dict_vectorizer(Node& node) {
  const Tensor vocabulary = one_list_of(node, {"int64_vocabulary", "string_vocabulary"});
  const Values map = entries(node);
  return spread_out(map[1], positions_among(vocabulary, map[0]), vocabulary.size(),
                    scalar(0, map[1].dtype()));
}

Results cast_map(Node& node) {
  constexpr DType kTypes[] = {DType::Float32, DType::String, DType::Int64};
  const DType to = kTypes[node.choice("cast_to", {"TO_FLOAT", "TO_STRING", "TO_INT64"})];
  const int64_t width = node.integer("max_map", 1);
  const bool dense = node.choice("map_form", {"DENSE", "SPARSE"}) == 0;
  const Values map = entries(node);
  const Value keys = map[0];
  require(keys.dtype() == DType::Int64, "the map's keys must be int64, got ", keys.dtype());
  const bool has_text = map[1].dtype() == DType::String || to == DType::String;
  const Value values = has_text ? cast_strings(map[1], to) : cast(map[1], to);
  if (dense) return unsqueeze(take(values, top_k(keys, 0, keys.dim(0), /*largest=*/false).second, 0), 0);
  require(width > 0 && width < kMaxElements, "max_map must be positive, got ", width);
  const Value fill = to == DType::String ? constant(Tensor::of_strings({}, {"0"})) : scalar(0, to);
  return spread_out(values, where(less(keys, 0), width, minimum(keys, width)), width, fill);
}

const Family kMlFeaturesFamily(kDomain, {
                                            {"ArrayFeatureExtractor", array_feature_extractor},
                                            {"Binarizer", binarizer},
                                            {"CastMap", cast_map},
                                            {"CategoryMapper", category_mapper},
                                            {"DictVectorizer", dict_vectorizer},
                                            {"FeatureVectorizer", feature_vectorizer},
                                            {"Imputer", imputer, kAllInputs},
                                            {"LabelEncoder", label_encoder, kAllInputs},
                                            {"Normalizer", normalizer},
                                            {"OneHotEncoder", one_hot_encoder, kAllInputs},
                                            {"Scaler", scaler},
                                            {"ZipMap", zip_map, kAllInputs},
                                        });

}  // namespace
}  // namespace sardonyx::ops::ml
