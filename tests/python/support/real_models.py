"""Loads and compares whole models. Each engine gets one thread, since other tests have the other cores."""

import os

import numpy as np

import sardonyx as sx
from sardonyx.testing import get_target


def load(source, **options):
    return sx.load(source, threads=1, **options)


def load_peer(source):
    return get_target("onnxruntime").load(source, 1)


def distance(got, want):
    """The relative L2 error of an array, or of the one output in a dict."""
    if isinstance(want, dict):
        (name,) = want
        got, want = got[name], want[name]
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def assert_fast_paths(explanation, *kernels):
    """The CPU target uses the vectors that PyTorch finds, and the explanation of a run has these kernels."""
    import torch

    vectors = torch.backends.cpu.get_cpu_capability().lower()
    if vectors in ("avx2", "avx512") and "SARDONYX_ISA" not in os.environ:
        assert sx.targets()[0].detail.startswith(vectors)
    for kernel in kernels:
        assert f"[cpu] {kernel}" in explanation
