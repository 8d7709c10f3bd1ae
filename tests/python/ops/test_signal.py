"""Fourier transforms of every kind of length, against NumPy in float64."""

import numpy as np
import pytest
from support.one_node import run_node

import sardonyx as sx

pytestmark = pytest.mark.targets("cpu", "cuda*")

# Direct, mixed radix, with a middling prime factor, prime, and with a large prime factor.
LENGTHS = [1, 2, 7, 64, 65, 400, 1024, 61 * 59, 67, 4099, 12 * 101, 67 * 71]


def pairs(z):
    return np.stack([z.real, z.imag], -1)


def assert_accurate(got, want, dtype):
    """As a good FFT is: within a few roundings of the spectrum's overall size."""
    assert (got.dtype, got.shape) == (dtype, want.shape)
    assert np.linalg.norm(got - want) <= 5 * np.finfo(dtype).eps * np.linalg.norm(want)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", LENGTHS)
def test_complex_transforms(target, n, dtype):
    x = np.random.default_rng(n).normal(size=(2, n, 3, 2)).astype(dtype)
    z = x.astype(np.float64) @ [1, 1j]
    for inverse, transform in enumerate([np.fft.fft, np.fft.ifft]):
        got = run_node(target, "DFT", [x], opset=17, axis=1, inverse=inverse)
        assert_accurate(got, pairs(transform(z, axis=1)), dtype)


@pytest.mark.parametrize("n", LENGTHS)
def test_one_sided_transforms_cut_or_pad_the_signal(target, n):
    x = np.random.default_rng(n).normal(size=(3, 100, 2)).astype(np.float32)
    wide = x.astype(np.float64)
    got = run_node(target, "DFT", [x[..., :1], np.array(n)], onesided=1)
    assert_accurate(got, pairs(np.fft.rfft(wide[..., 0], n)), np.float32)
    got = run_node(target, "DFT", [x, np.array(n)], onesided=1, inverse=1)
    assert_accurate(got, np.fft.irfft(wide @ [1, 1j], n)[..., None], np.float32)


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("n", [2**18, 100_003])
def test_a_length_whose_matrix_would_not_fit_in_memory(target, n):
    x = np.random.default_rng(0).normal(size=(1, n, 1)).astype(np.float32)
    assert_accurate(run_node(target, "DFT", [x]), pairs(np.fft.fft(x[..., 0].astype(np.float64))), np.float32)


@pytest.mark.parametrize(("length", "step"), [(20, 5), (400, 160), (97, 1000), (1000, 7)])
def test_short_time_transform(target, length, step):
    x = np.random.default_rng(0).normal(size=(2, 1000, 1)).astype(np.float32)
    window = np.hanning(length).astype(np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0].astype(np.float64), length, 1)[:, ::step]
    got = run_node(target, "STFT", [x, np.array(step), window])
    assert_accurate(got, pairs(np.fft.rfft(frames * window)), np.float32)


def test_small_bins_of_short_frames_do_not_cancel_to_zero(target):
    """A vocoder divides by them for the phase."""
    x = np.float32(0.1 * np.sin(np.arange(2000) / 300) - 0.03)
    window = np.hanning(21)[:20].astype(np.float32)
    got = run_node(target, "STFT", [x[None, :, None], np.array(5), window])[0, :, -1, 0]
    frames = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), 20)[::5]
    np.testing.assert_allclose(got, np.fft.rfft(frames * window)[:, -1].real, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("onesided", [0, 1])
@pytest.mark.parametrize("length", [20, 21, 400, 134])
def test_real_bins_have_no_imaginary_part(target, length, onesided, dtype):
    x = np.random.default_rng(0).normal(size=(2, length, 1)).astype(dtype)
    inputs = [x, np.array(length), np.hanning(length).astype(dtype)]
    short_time = run_node(target, "STFT", inputs, onesided=onesided)[:, 0]
    whole = run_node(target, "DFT", [x], onesided=onesided)
    for spectra in (short_time, whole):
        zero_bins = np.flatnonzero((spectra[..., 1] == 0).all(0))
        assert zero_bins.tolist() == ([0] if length % 2 else [0, length // 2])


def test_an_inverse_ignores_the_imaginary_part_of_real_bins(target):
    spectrum = np.float32([[[4, np.nan], [0, 0], [4, np.inf]]])
    assert run_node(target, "DFT", [spectrum], onesided=1, inverse=1).ravel().tolist() == [2, 0, 2, 0]


@pytest.mark.parametrize("size", [0, 1, 2, 9])
@pytest.mark.parametrize(("op_type", "window"), [("HannWindow", np.hanning), ("BlackmanWindow", np.blackman)])
def test_symmetric_windows(target, op_type, window, size):
    got = run_node(target, op_type, [np.array(size)], periodic=0, output_datatype=11)
    np.testing.assert_allclose(got, window(size), atol=1e-15)


def test_a_length_past_the_limit_is_refused(target):
    with pytest.raises(sx.UnsupportedError, match=r"at most 2\^26 points, got 2147483647"):
        run_node(target, "DFT", [np.ones((1, 4, 1), np.float32), np.array(2**31 - 1)], opset=17, axis=1)
