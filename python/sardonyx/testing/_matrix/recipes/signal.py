"""Fourier transforms, windows and mel filters."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..builder import Builder
from ..dtypes import Array, code, is_float, wide
from ..formulas.evaluator import evaluate
from ..registry import recipe


def _complex(x: Array) -> Array:
    return np.asarray(wide(x) @ np.array([1, 1j])[: x.shape[-1]])


def _parts(z: Array) -> Array:
    return np.stack([z.real, z.imag], -1)


@recipe("DFT")
def dft(b: Builder) -> None:
    real, both = b.data(2, 16, 3, 1), b.data(2, 3, 13, 2)
    default_axis = 1 if b.version < 20 else 2
    b.node([real], _parts(np.fft.fft(_complex(real), axis=default_axis)))
    b.node([real, np.array(10)], _parts(np.fft.rfft(wide(real)[..., 0], 10, 1)), axis=1, onesided=1)
    b.node([both], _parts(np.fft.ifft(_complex(both))), axis=-2, inverse=1)
    b.node([both, 67], _parts(np.fft.fft(_complex(both), 67)), axis=2)


@recipe("STFT")
def stft(b: Builder) -> None:
    def frames(x: Array, length: int, step: int) -> Array:
        return np.lib.stride_tricks.sliding_window_view(_complex(x), length, 1)[:, ::step]

    real, both, window = b.data(2, 41, 1), b.data(1, 30, 2), b.data(12, low=0, high=1)
    b.node([real, np.array(5), window], _parts(np.fft.fft(frames(real, 12, 5) * wide(window))[..., :7]))
    b.node([both, 7, None, 8], _parts(np.fft.fft(frames(both, 8, 7))), onesided=0)


@recipe("HannWindow", "HammingWindow", "BlackmanWindow")
def window(b: Builder) -> None:
    def add(size: int, periodic: int, coefficients: list[float], **attributes: Any) -> None:
        angle = 2 * np.pi * np.arange(size) / (size if periodic else size - 1)
        want = sum(each * np.cos(order * angle) for order, each in enumerate(coefficients))
        attributes |= {"periodic": periodic, "output_datatype": code(b.dtype_of("T2"))}
        # The spec's bodies work in float32, whatever the output.
        b.node([np.array(size)], want, computed_in=np.float32, **attributes)

    hamming = [0.54, -0.46] if b.has("alpha") else [25 / 46, -21 / 46]
    coefficients = {"HannWindow": [0.5, -0.5], "HammingWindow": hamming, "BlackmanWindow": [0.42, -0.5, 0.08]}
    # An integer window is 1 at its peak, if it has one there, but only Hann's is so in every precision.
    peaked = is_float(b.dtype_of("T2")) or b.op_type == "HannWindow"
    add(70 if peaked else 71, 1, coefficients[b.op_type])
    add(10, 0, coefficients[b.op_type])
    if b.has("alpha"):
        add(9, 1, [5.5, -3.25], alpha=5.5, beta=3.25)


@recipe("MelWeightMatrix")
def mel_weight_matrix(b: Builder) -> None:
    inputs = [np.array(value) for value in (6, 64, 8000, 96.0, 3584.0)]
    want = evaluate("MelWeightMatrix", inputs)
    b.node(inputs, want, output_datatype=code(b.dtype_of("T3")), computed_in=np.float32)
