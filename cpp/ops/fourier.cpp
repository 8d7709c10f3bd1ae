#include "ops/fourier.h"

#include <array>
#include <bit>
#include <cmath>
#include <numbers>

namespace sardonyx::ops {

using namespace ir;

namespace {

// Up to this length, one product with the whole matrix is quicker than the passes that would save arithmetic.
constexpr int64_t kLongestDirect = 64;
// Longer ones are split by factors near this one: the arithmetic per element grows with the factor, and the
// number of passes over memory shrinks with its logarithm.
constexpr int64_t kRadix = 16;
// The tables of roots are built with the plan, and are as long as the transform.
constexpr int64_t kLongestTransform = int64_t{1} << 26;

using Complex = std::array<double, 2>;

// exp(2 pi i k / n), exact at the quarter turns.
Complex root_of_unity(int64_t k, int64_t n) {
  k = 4 * ((k % n + n) % n);
  const double angle = std::numbers::pi / 2 * static_cast<double>(k % n) / static_cast<double>(n);
  Complex root{std::cos(angle), std::sin(angle)};
  for (int64_t quarter = 0; quarter < k / n; ++quarter) root = {-root[1], root[0]};
  return root;
}

// [rows, 2, columns], rounded once from doubles.
Value table(DType dtype, int64_t rows, int64_t columns,
            const std::function<Complex(int64_t, int64_t)>& entry) {
  const Tensor tensor = Tensor::empty(dtype, {rows, 2, columns});
  const auto fill = [&](auto* elements) {
    for (int64_t row = 0; row < rows; ++row, elements += 2 * columns) {
      for (int64_t column = 0; column < columns; ++column) {
        const Complex number = entry(row, column);
        elements[column] = number[0];
        elements[columns + column] = number[1];
      }
    }
  };
  dtype == DType::Float64 ? fill(tensor.elements<double>().data()) : fill(tensor.elements<float>().data());
  return constant(tensor);
}

// The real [2n, parts * n] matrix of a transform. Its rows are (frequency, part) and its columns (part,
// time).
Value transform_matrix(DType dtype, int64_t n, int64_t parts, int sign) {
  const auto entry = [=](int64_t frequency, int64_t column) {
    const Complex root = root_of_unity(sign * frequency * (column % n), n);
    return column < n ? root : Complex{-root[1], root[0]};
  };
  return flatten(table(dtype, n, parts * n, entry), 0, 1);
}

// The complex product of x[..., parts, n] and factors[..., 2, n].
Value rotated(Value x, Value factors) {
  if (x.dim(-2) == 1) return x * factors;
  const Value signs = constant(Tensor::of<float>(DType::Float32, {2, 1}, {-1, 1}));
  return x * slice(factors, -2, 0, 1) + flip(x, -2) * (slice(factors, -2, 1, 1) * cast(signs, x.dtype()));
}

// A factor to split off, or 1 if there is no small one. What is left stays wide enough for a matrix product.
int64_t radix_of(int64_t n) {
  for (int64_t radix = kRadix; radix > 1; --radix) {
    if (n % radix == 0 && n / radix >= kRadix) return radix;
  }
  for (int64_t radix = 2; radix <= kLongestDirect; ++radix) {
    if (n % radix == 0) return radix;
  }
  return 1;
}

Value transform(Value x, int sign);

// Bluestein: with jk = (j^2 + k^2 - (k - j)^2) / 2, the transform is a convolution, of any convenient length.
Value transform_by_convolution(Value x, int64_t n, int sign) {
  const auto length = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * n - 1)));
  const auto chirp_at = [n](int64_t j, int direction) {
    return root_of_unity(direction * static_cast<int64_t>(static_cast<__int128>(j) * j % (2 * n)), 2 * n);
  };
  const Value chirp = table(x.dtype(), 1, n, [&](int64_t, int64_t j) { return chirp_at(j, sign); });
  const Value filter = table(x.dtype(), 1, length, [&](int64_t, int64_t j) {
    const int64_t lag = std::min(j, length - j);
    return lag < n ? chirp_at(lag, -sign) : Complex{};
  });
  const Value spectrum = transform(pad(rotated(x, chirp), {0, 0, 0}, {0, 0, length - n}, 0), -1);
  const Value convolved = transform(rotated(spectrum, transform(filter, -1) / length), 1);
  return rotated(slice(convolved, 2, 0, n), chirp);
}

// Cooley and Tukey. Gives [rows, 2, n] for the last factor n, and lists the other factors: the rows are
// (batch, factors...), and the first factor is the frequency's least significant digit.
Value transform_to_digits(Value x, int sign, Dims& factors) {
  const int64_t n = x.dim(2).pin(), parts = x.dim(1).pin();
  if (n <= kLongestDirect) {
    const Value matrix = swap_axes(transform_matrix(x.dtype(), n, parts, sign), 0, 1);
    return swap_axes(unflatten(matmul(flatten(x, 1, 2), matrix), 1, {n, 2}), 1, 2);
  }
  const int64_t radix = radix_of(n), rest = n / radix;
  if (radix == 1) return transform_by_convolution(x, n, sign);
  const Value columns = reshape(x, {x.dim(0), parts * radix, rest});
  const Value mixed =
      unflatten(matmul(transform_matrix(x.dtype(), radix, parts, sign), columns), 1, {radix, 2});
  const Value twiddles =
      table(x.dtype(), radix, rest, [=](int64_t k, int64_t j) { return root_of_unity(sign * k * j, n); });
  factors.emplace_back(radix);
  return transform_to_digits(flatten(rotated(mixed, twiddles), 0, 1), sign, factors);
}

Value transform(Value x, int sign) {
  Dims rows{x.dim(0)};
  const Value digits = unflatten(transform_to_digits(x, sign, rows), 0, rows);
  const int rank = digits.rank();
  Axes order{0, rank - 2, rank - 1};
  for (int axis = rank - 3; axis > 0; --axis) order.push_back(axis);
  return flatten(transpose(digits, order), 2, rank - 1);
}

}  // namespace

Value fourier_transform(Value x, bool inverse) {
  if (x.dim(2) > kLongestTransform) {
    fail(ErrorKind::Unsupported, "a transform may have at most 2^26 points, got ", x.dim(2));
  }
  return transform(x, inverse ? 1 : -1);
}

}  // namespace sardonyx::ops
