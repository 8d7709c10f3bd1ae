"""Checks one operator against another engine, on random data."""

import copy

import numpy as np
from onnx import helper
from support.one_node import freeze, one_node

from sardonyx.testing import assert_close, get_target


def normal(*shape, dtype=np.float32, scale=1.0, seed=0):
    """The same numbers for the same arguments."""
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def codes(*shape, dtype=np.uint8, low=None, high=None, seed=0):
    """Integers from `low` to `high`, or over the dtype's range."""
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True)


def assert_agrees(target, peer, op_type, inputs, outputs=1, tolerance=1e-5, **attributes):
    """With and without the optimiser, and with all inputs but the first as constants."""
    model, feeds = one_node(op_type, inputs, outputs, **attributes)
    if domain := attributes.get("domain"):
        model.opset_import.append(helper.make_opsetid(domain, 1))
    frozen = copy.deepcopy(model)
    first = freeze(frozen, feeds, keep=["x0"])
    want = get_target(peer).run(frozen, first)
    for got in (
        target.run(model, feeds),
        target.run(model, feeds, optimize=False),
        target.run(frozen, first),
    ):
        assert_close(got, want, rtol=tolerance, atol=tolerance)
