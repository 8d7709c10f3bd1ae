// The vocabulary of lowerings. Each function adds to the current Builder's graph, checks its arguments
// (ModelError), and takes axes that may count from the end. Work on small values that are known on the
// host becomes formulas instead of nodes.
#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "core/error.h"
#include "ir/value.h"

namespace sardonyx {
class StringPool;
}

namespace sardonyx::ir {

class Constant;
using Axes = std::vector<int64_t>;

// Sources

// Tensors up to this size are tracked as formulas: room for the pads of the highest rank.
constexpr int64_t kMaxKnownElements = 64;

Value constant(std::shared_ptr<const Constant> source);
Value constant(Tensor dense_host_tensor);
Value scalar(Scalar element);
Value scalar(double number, DType dtype);  // rounds as Cast does, without saturating
Value from_scalars(DType dtype, const Shape& shape, std::vector<Scalar> elements);
Value from_dims(const Dims& dims);                          // one-dimensional int64
Value full(const Dims& shape, double number, DType dtype);  // a broadcast: takes no memory
Value iota(const Dims& shape, int64_t axis);                // each element's int64 position along the axis
Value arange(Dim count);                                    // like iota, it takes no memory
Value none();                                               // an empty optional
// The elements in row-major order, if they are few and follow from constants and shapes alone.
std::optional<std::vector<Scalar>> known_elements(Value x);
// The number that every element is, if that is known statically.
std::optional<Number> uniform_constant(Value x);

// Views. Only reshape and contiguous may copy.

Value reshape(Value x, const Dims& shape);
Value try_reshape(Value x, const Dims& shape);        // absent if it would copy; the sizes must agree
Value flatten(Value x, int64_t first, int64_t last);  // merges the axes from first to last, inclusive
Value unflatten(Value x, int64_t axis, const Dims& parts);
Value transpose(Value x, const Axes& permutation);
Value move_axis(Value x, int64_t from, int64_t to);
Value swap_axes(Value x, int64_t a, int64_t b);
Value unsqueeze(Value x, int64_t axis);  // the axis counts in the result
Value squeeze(Value x, int64_t axis);
Value slice(Value x, int64_t axis, Dim start, Dim count, Dim step = 1);  // must lie inside the axis
Value select(Value x, int64_t axis, Dim position);                       // drops the axis
Value flip(Value x, int64_t axis);
Value diagonal(Value x, int64_t kept_axis, int64_t dropped_axis);
// Replaces an axis by two, [count, size]: element (i, j) is the old i * step + j * dilation.
Value windows(Value x, int64_t axis, Dim count, Dim size, Dim step, Dim dilation = 1);
Dims broadcast_shapes(const Dims& a, const Dims& b);
Value broadcast_to(Value x, const Dims& shape);
Value along_axis(Value vector, int64_t axis, int rank);  // [n] as [1, ..., n, ..., 1]
Value bitcast(Value x, DType dtype);                     // of the same size in memory
bool is_dense(Value x);                                  // provably row-major without gaps
Value contiguous(Value x);

// Elementwise. Arguments broadcast. Values must share a dtype, which plain numbers and Dims take on.

class Term {
 public:
  Term(Value value) : value_(value) {}
  Term(Scalar number) : number_(number) {}
  Term(Dim dim) : number_(dim) {}
  Term(double number) : number_(Number::of(number)) {}
  template <std::integral T>
  Term(T number) : number_(Number::of(static_cast<int64_t>(number))) {}

  Value value() const { return value_; }
  Scalar number() const { return number_; }

 private:
  Value value_;
  Scalar number_ = Number();
};

Value map(ScalarOp op, std::initializer_list<Term> arguments);
Value cast(Value x, DType dtype, CastMode mode = {});
Value widen(Value x);  // to its compute_type, for a formula that should round once

Value operator+(Term a, Term b);
Value operator-(Term a, Term b);
Value operator*(Term a, Term b);
Value operator/(Term a, Term b);
Value operator&(Value a, Term b);
Value operator|(Value a, Term b);
Value operator-(Value x);
Value operator~(Value x);
Value minimum(Term a, Term b);
Value maximum(Term a, Term b);
Value clamp(Value x, Term low, Term high);
Value power(Term a, Term b);
Value modulo(Term a, Term b);
Value equal(Term a, Term b);
Value less(Term a, Term b);
Value less_equal(Term a, Term b);
Value greater(Term a, Term b);
Value greater_equal(Term a, Term b);
Value where(Value condition, Term a, Term b);  // a or b must be a Value
Value is_nan(Value x);
Value abs(Value x);
Value floor(Value x);
Value ceil(Value x);
Value round(Value x);
Value sqrt(Value x);
Value exp(Value x);
Value log(Value x);
Value tanh(Value x);
Value sigmoid(Value x);

// Data movement

enum class Reduction : uint8_t { Replace, Sum, Product, Mean, Max, Min, ArgMax, ArgMin, LogSumExp };

Value concat(const Values& parts, int64_t axis);
Value stack(const Values& parts, int64_t axis);
Value pad(Value x, const Dims& before, const Dims& after, Term fill);  // one entry per axis; negative crops
// ONNX's Gather: the axis is replaced by the indices' axes.
Value take(Value data, Value indices, int64_t axis);
// data[s..., d1..dk] and k indices that broadcast with s: result[s] = data[s, index1[s], ..., indexk[s]].
Value gather(Value data, const Values& indices);
// A copy of `initial` in which the elements gather(address(copy), indices) are combined with `updates`.
// `address` may use only functions that make views.
Value scatter(Value initial, const std::function<Value(Value)>& address, const Values& indices, Value updates,
              Reduction op = Reduction::Replace);

// Accumulation. These take narrow inputs as they are, and give compute_type: cast the result back.

Value reduce(Reduction op, Value x, const Axes& axes, bool keep_axes = false);  // Sum to Min
Value arg_reduce(Reduction op, Value x, int64_t axis, bool keep_axis = false, bool last_of_ties = false);
Value prefix(Reduction op, Value x, int64_t axis, bool exclusive = false);  // Sum, Product, LogSumExp
std::pair<Value, Value> top_k(Value x, int64_t axis, Dim k, bool largest);  // keeps the dtype; positions
Value matmul(Value a, Value b);                                             // by NumPy's rules

// How a kernel slides over the spatial axes; one entry per axis.
struct Sliding {
  Shape strides;
  Shape dilations;
  Dims pads_before;  // may be negative
  Dims positions;    // the result's extents
};
// In ONNX's order: x[N, C, spatial...] and weights[M, C / groups, kernel...].
Value conv(Value x, Value weights, const Sliding& sliding, int64_t groups, int padding = 0);
Value pool(Reduction op, Value x, const Shape& kernel, const Sliding& sliding);  // Max, Sum, ArgMax

// Host work whose result types are known beforehand. Tensors are dense, and the outputs are allocated.

using HostKernel =
    std::function<void(std::span<const Tensor> inputs, std::span<const Tensor> outputs, StringPool&)>;
struct TensorType {
  DType dtype;
  Dims shape;
};
// `function` outlives the lowering, so it must own what it captures, and hold no Value or Dim.
// `row_grain` is as in Host.
Values on_host(std::string label, const Values& inputs, const std::vector<TensorType>& outputs,
               HostKernel function, int64_t row_grain = 0);

}  // namespace sardonyx::ir
