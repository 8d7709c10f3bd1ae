#include "targets/cuda/simulator/libraries.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/number.h"
#include "targets/cuda/simulator/machine.h"

namespace sardonyx::cuda {
namespace {

void expect(bool condition, const char* rule) {
  if (!condition) fail(ErrorKind::Target, "cuda-sim: a library call breaks the rule that ", rule);
}

Region region_of(const std::byte* data, DType dtype, int64_t elements, bool writable) {
  return {data, data + elements * size_of(dtype), writable};
}

Region region_of(const Matrices& matrices, DType dtype, int64_t batch, bool writable) {
  expect(matrices.rows > 0 && matrices.columns > 0, "matrices are not empty");
  expect(matrices.leading >= matrices.rows, "the leading dimension is at least the number of rows");
  expect(matrices.batch_stride >= 0, "batch strides are not negative");
  const int64_t last = (batch - 1) * matrices.batch_stride + (matrices.columns - 1) * matrices.leading;
  return region_of(matrices.data, dtype, last + matrices.rows, writable);
}

double read(const std::byte* data, DType dtype, int64_t offset) {
  return load_number(dtype, flip_address(data) + offset * size_of(dtype)).real();
}

void write(std::byte* data, DType dtype, int64_t offset, double value) {
  store_number(convert(Number::of(value), dtype), flip_address(data) + offset * size_of(dtype));
}

std::vector<double> read_all(const Region& region, DType dtype) {
  std::vector<double> values((region.end - region.begin) / size_of(dtype));
  for (size_t i = 0; i < values.size(); ++i) values[i] = read(region.begin, dtype, i);
  return values;
}

// One matrix of the batch, after its transposition, as `count` dense lines: its rows, or else its columns.
std::vector<double> read_lines(const Matrices& matrices, DType dtype, int64_t index, bool rows, int64_t count,
                               int64_t length) {
  const bool along_storage = rows == matrices.transposed;
  std::vector<double> values;
  for (int64_t line = 0; line < count; ++line) {
    for (int64_t i = 0; i < length; ++i) {
      const int64_t offset = along_storage ? line * matrices.leading + i : i * matrices.leading + line;
      values.push_back(read(matrices.data, dtype, index * matrices.batch_stride + offset));
    }
  }
  return values;
}

// To ten bits after the point, with ties away from zero as in cvt.rna.tf32.
std::vector<double> as_factors(std::vector<double> values, bool in_tf32) {
  for (double& value : values) {
    if (in_tf32 && std::isfinite(value))
      value = std::bit_cast<float>((std::bit_cast<uint32_t>(static_cast<float>(value)) + 0x1000) & ~0x1fffu);
  }
  return values;
}

double dot(const double* a, const double* b, int64_t count) {
  constexpr int kChains = 8;  // independent sums, which the compiler turns into vectors
  double sums[kChains] = {};
  for (; count >= kChains; count -= kChains, a += kChains, b += kChains) {
    for (int i = 0; i < kChains; ++i) sums[i] += a[i] * b[i];
  }
  return std::inner_product(a, a + count, b, std::accumulate(sums, sums + kChains, 0.0));
}

int64_t rows_of(const Matrices& matrices) { return matrices.transposed ? matrices.columns : matrices.rows; }
int64_t columns_of(const Matrices& matrices) {
  return matrices.transposed ? matrices.rows : matrices.columns;
}

}  // namespace

std::vector<Region> check_call(const Gemm& gemm) {
  expect(gemm.batch > 0 && !gemm.result.transposed, "there is a result, and it is not transposed");
  expect(rows_of(gemm.a) == gemm.result.rows && columns_of(gemm.b) == gemm.result.columns &&
             columns_of(gemm.a) == rows_of(gemm.b),
         "sizes agree");
  return {region_of(gemm.a, gemm.dtype, gemm.batch, false), region_of(gemm.b, gemm.dtype, gemm.batch, false),
          region_of(gemm.result, gemm.result_dtype, gemm.batch, true)};
}

void simulate_call(const Gemm& gemm) {
  const Matrices& result = gemm.result;
  const int64_t depth = columns_of(gemm.a);
  for (int64_t index = 0; index < gemm.batch; ++index) {
    const auto a = as_factors(read_lines(gemm.a, gemm.dtype, index, true, result.rows, depth), gemm.in_tf32);
    const auto b =
        as_factors(read_lines(gemm.b, gemm.dtype, index, false, result.columns, depth), gemm.in_tf32);
    for (int64_t column = 0; column < result.columns; ++column) {
      for (int64_t row = 0; row < result.rows; ++row) {
        write(result.data, gemm.result_dtype, index * result.batch_stride + column * result.leading + row,
              dot(&a[row * depth], &b[column * depth], depth));
      }
    }
  }
}

std::vector<Region> check_call(const Convolution& c) {
  for (const int axis : {0, 1}) {
    const int room = c.size[axis] + 2 * c.pads[axis] - ((c.kernel[axis] - 1) * c.dilations[axis] + 1);
    expect(c.pads[axis] >= 0 && room >= 0 && c.positions[axis] == room / c.strides[axis] + 1,
           "the result's size follows from equal pads on both sides");
  }
  const int64_t batch = c.batch, filters = c.filters;
  return {region_of(c.x, c.dtype, batch * c.size[0] * c.size[1] * c.channels, false),
          region_of(c.weights, c.dtype, filters * c.kernel[0] * c.kernel[1] * (c.channels / c.groups), false),
          region_of(c.result, c.dtype, batch * c.positions[0] * c.positions[1] * filters, true)};
}

void simulate_call(const Convolution& c) {
  const auto regions = check_call(c);
  const auto x = as_factors(read_all(regions[0], c.dtype), c.in_tf32);
  const auto weights = as_factors(read_all(regions[1], c.dtype), c.in_tf32);
  const int64_t depth = c.channels / c.groups, taps = c.kernel[0] * c.kernel[1];
  const int64_t pixels = int64_t{c.batch} * c.positions[0] * c.positions[1];
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    const int64_t image = pixel / c.positions[1] / c.positions[0];
    const int64_t top = pixel / c.positions[1] % c.positions[0] * c.strides[0] - c.pads[0];
    const int64_t left = pixel % c.positions[1] * c.strides[1] - c.pads[1];
    for (int filter = 0; filter < c.filters; ++filter) {
      double sum = c.accumulates ? read(c.result, c.dtype, pixel * c.filters + filter) : 0;
      for (int tap = 0; tap < taps; ++tap) {
        const int64_t row = top + tap / c.kernel[1] * c.dilations[0];
        const int64_t column = left + tap % c.kernel[1] * c.dilations[1];
        if (row < 0 || row >= c.size[0] || column < 0 || column >= c.size[1]) continue;
        const int64_t source = ((image * c.size[0] + row) * c.size[1] + column) * c.channels;
        sum += dot(&x[source + filter / (c.filters / c.groups) * depth],
                   &weights[(filter * taps + tap) * depth], depth);
      }
      write(c.result, c.dtype, pixel * c.filters + filter, sum);
    }
  }
}

}  // namespace sardonyx::cuda
