"""Loads and compares whole models. Each engine gets one thread, since other tests have the other cores."""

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
