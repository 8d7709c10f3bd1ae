// Signal processing: Fourier transforms, windows and the mel scale.
#include <numbers>

#include "ops/elements.h"
#include "ops/fourier.h"
#include "ops/node.h"

namespace sardonyx::ops {
namespace {

void require_parts(Value x) {
  require(x.rank() >= 2 && (x.dim(-1) == 1 || x.dim(-1) == 2),
          "the signal must end in an axis of 1 (real) or 2 (complex), got ", x);
}

// x[..., parts, n]
Value transform_rows(Value x, bool inverse) {
  Dims shape = x.shape();
  const Value rows = reshape(x, {product(std::span(shape).first(x.rank() - 2)), x.dim(-2), x.dim(-1)});
  shape[x.rank() - 2] = 2;
  return reshape(fourier_transform(rows, inverse), shape);
}

// Cuts the last axis, or pads it with zeros.
Value with_length(Value x, Dim length) {
  if (length <= x.dim(-1)) return slice(x, -1, 0, length);
  Dims after(x.rank(), 0);
  after.back() = length - x.dim(-1);
  return pad(x, Dims(x.rank(), 0), after, 0);
}

// spectra[..., 2, bins] of real signals of this length. The first bin and the middle one are their own mirror
// images, so their imaginary parts are zero, whatever rounding a fast transform has left there.
Value with_real_bins(Value spectra, Dim length) {
  const Value bin = arange(spectra.dim(-1));
  return where(equal(unsqueeze(arange(2), 1), 1) & (equal(bin, 0) | equal(bin * 2, length)), 0, spectra);
}

Results dft(Node& node) {
  const Value signal = node.input(0);
  require_parts(signal);
  const bool inverse = node.flag("inverse"), one_sided = node.flag("onesided");
  const int axis =
      signal.axis(node.optional_input(2) ? node.read_dim(node.input(2)).pin() : node.integer("axis", -2));
  require(axis < signal.rank() - 1, "axis must not be the last, which holds the real and imaginary parts");
  require(!one_sided || signal.dim(-1) == 1 + inverse,
          "a one-sided transform takes real input and its inverse", " complex input, got ", signal);
  Value x = move_axis(widen(signal), axis, -1);
  const Dim natural = one_sided && inverse ? 2 * (x.dim(-1) - 1) : x.dim(-1);
  const Dim n = node.optional_input(1) ? node.read_dim(node.input(1)) : natural;
  require(n > 0, "the transform's length must be positive, got ", n);
  const Dim half = n / 2 + 1;
  if (one_sided && inverse) {
    // Each frequency that has a mirror image stands for both, and their imaginary parts cancel.
    const Value frequency = arange(half);
    const Value has_mirror = greater(frequency, 0) & less(frequency * 2, n);
    x = with_real_bins(with_length(x, half), n) * (1 + cast(has_mirror, x.dtype()));
  }
  Value y = transform_rows(with_length(x, n), inverse);
  if (one_sided) y = inverse ? slice(y, -2, 0, 1) : slice(y, -1, 0, half);
  if (signal.dim(-1) == 1) y = with_real_bins(y, n);
  if (inverse) y = y / n;
  return cast(move_axis(y, -1, axis), signal.dtype());
}

// Float32 cancels to exactly zero in about one of a million bins of a smooth signal, and a phase that is
// taken as atan(imaginary / real) is then NaN. Frames this short are one small product, so float64 costs
// little.
constexpr int64_t kLongestFrameInFloat64 = 64;

Results stft(Node& node) {
  // PyTorch leaves the last axis out for real signals.
  const Value signal = node.input(0).rank() == 2 ? unsqueeze(node.input(0), 2) : node.input(0);
  require(signal.rank() == 3, "the signal must be [batch, length, 1 or 2], got ", signal);
  require_parts(signal);
  const Value window = node.optional_input(2);
  const Dim samples = signal.dim(1), step = node.read_dim(node.input(1));
  const Dim length = node.optional_input(3) ? node.read_dim(node.input(3)) : window ? window.size() : samples;
  require(step > 0, "frame_step must be positive, got ", step);
  require(length > 0 && length <= samples, "the frame's length must be in [1, ", samples, "], got ", length);
  const Dim count = (samples - length) / step + 1;
  Value frames = widen(swap_axes(windows(signal, 1, count, length, step > samples ? samples : step), 2, 3));
  if (length <= kLongestFrameInFloat64) frames = cast(frames, DType::Float64);
  if (window) {
    require(window.rank() == 1 && window.dim(0) == length, "the window must have shape [", length, "], got ",
            window);
    frames = frames * cast(window, frames.dtype());
  }
  Value spectra = transform_rows(frames, false);
  if (node.flag("onesided", true)) spectra = slice(spectra, -1, 0, length / 2 + 1);
  if (signal.dim(2) == 1) spectra = with_real_bins(spectra, length);
  return cast(swap_axes(spectra, 2, 3), signal.dtype());
}

Value as_output_type(const Node& node, Value x) {
  const DType dtype = node.dtype("output_datatype", DType::Float32);
  require(is_float(dtype) || is_integer(dtype), "output_datatype must be a number type, got ", dtype);
  return cast(x, dtype);
}

// a - b cos(angle) + c cos(2 angle), over one turn.
Value cosine_window(const Node& node, double a, double b, double c) {
  const Dim size = node.read_dim(node.input(0));
  require(size >= 0, "size must not be negative, got ", size);
  const Dim period = node.flag("periodic", true) ? size : size - 1;
  // A symmetric window of one point is its own peak.
  const Value turns =
      period == 0 ? full({size}, 0.5, DType::Float64) : cast(arange(size), DType::Float64) / period;
  const auto wave = [&](int cycles) { return map(ScalarOp::Cos, {turns * (2 * std::numbers::pi * cycles)}); };
  return as_output_type(node, c == 0 ? a - b * wave(1) : a + c * wave(2) - b * wave(1));
}

Results hann_window(Node& node) { return cosine_window(node, 0.5, 0.5, 0); }

Results hamming_window(Node& node) {
  return cosine_window(node, node.real("alpha", 25.0 / 46), node.real("beta", 21.0 / 46), 0);
}

Results blackman_window(Node& node) { return cosine_window(node, 0.42, 0.5, 0.08); }

Results mel_weight_matrix(Node& node) {
  const Dim bands = node.read_dim(node.input(0)), length = node.read_dim(node.input(1));
  const Dim rate = node.read_dim(node.input(2));
  require(bands >= 0 && length >= 0 && rate > 0,
          "num_mel_bins, dft_length and sample_rate must be positive, got ", Dims{bands, length, rate});
  // The mel scale's constant factor cancels on the way back to hertz.
  const auto mel = [&](int input) {
    return map(ScalarOp::Log1p, {cast(only_element(node.input(input), "an edge"), DType::Float64) / 700});
  };
  const Value mels = mel(3) + cast(arange(bands + 2), DType::Float64) * ((mel(4) - mel(3)) / (bands + 2));
  const Value corners = floor(map(ScalarOp::Expm1, {mels}) * 700 * (length + 1) / rate);
  const Value left = slice(corners, 0, 0, bands), peak = slice(corners, 0, 1, bands);
  const Value right = slice(corners, 0, 2, bands);
  const Value bin = cast(unsqueeze(arange(length / 2 + 1), 1), DType::Float64);
  const Value slope = where(less(bin, peak), (bin - left) / (peak - left), (right - bin) / (right - peak));
  return as_output_type(node, where(equal(bin, peak), 1, maximum(slope, 0)));
}

const Family kSignalFamily("", {
                                   {"BlackmanWindow", blackman_window},
                                   {"DFT", dft},
                                   {"HammingWindow", hamming_window},
                                   {"HannWindow", hann_window},
                                   {"MelWeightMatrix", mel_weight_matrix, kAllInputs},
                                   {"STFT", stft},
                               });

}  // namespace
}  // namespace sardonyx::ops
