"""The manual's bound on a sum, and the weights and inputs that put it to the test."""

import numpy as np

ROUNDOFF = 2.0**-24


def share_of_bound(got, exact, sizes, terms):
    """The largest error over what its element is allowed. `sizes` is each element's sum of |w * x|."""
    assert got.shape == exact.shape
    finite = np.isfinite(sizes)
    np.testing.assert_array_equal(got[~finite], exact[~finite])
    error, allowed = np.abs(got[finite] - exact[finite]), max(terms, 1024) * ROUNDOFF * sizes[finite]
    with np.errstate(divide="ignore"):
        return float(np.divide(error, allowed, where=error != 0, out=np.zeros_like(error)).max(initial=0))


def _by_pixel(rng, x):
    return rng.random([1 if axis == 1 else extent for axis, extent in enumerate(x.shape)])


def _by_channel(rng, x):
    return rng.random([extent if axis == 1 else 1 for axis, extent in enumerate(x.shape)])


def _large(rng):
    return 10 ** rng.uniform(0.5, 9)


def _spoiled(rng, x, value):
    return np.where(rng.random(x.shape) < 3 / x.size, value, x)


def _one_hot(rng, x):
    draws = rng.random(x.shape)
    return draws == draws.max(1, keepdims=True)


# Each changes normal numbers, whose second axis is the channels: of an input, or of weights.
INPUTS = {
    "plain": lambda rng, x: x,
    "rectified": lambda rng, x: np.maximum(x - rng.uniform(0, 2), 0),
    "positive": lambda rng, x: x + 10,
    "heavy tails": lambda rng, x: x * np.exp(rng.normal(0, rng.uniform(1, 4), x.shape)),
    "mostly empty": lambda rng, x: x * (_by_pixel(rng, x) < rng.choice([0.02, 0.3, 0.7])),
    "uneven pixels": lambda rng, x: x * 10 ** (rng.uniform(0.5, 4) * _by_pixel(rng, x)),
    "no-data pixels": lambda rng, x: np.where(_by_pixel(rng, x) < 0.01, -_large(rng), x),
    "outliers": lambda rng, x: _spoiled(rng, x, _large(rng)),
    "quiet start": lambda rng, x: (
        x / np.where(np.arange(x.shape[-1]) < x.shape[-1] * rng.random(), _large(rng), 1)
    ),
    "fading": lambda rng, x: x * rng.uniform(1.02, 1.1) ** -(np.arange(x.shape[-1]) % 200 * 4.0 % 97),
    "large features": lambda rng, x: (
        x * np.where(np.arange(x.shape[1]) % 29 == 0, _large(rng), 1).reshape(-1, *[1] * (x.ndim - 2))
    ),
    "uneven channels": lambda rng, x: x * 10 ** (6 * _by_channel(rng, x)),
    "one-hot": lambda rng, x: _one_hot(rng, x) * 1.0,
    "regions": lambda rng, x: (
        x
        * (np.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2)) == np.arange(x.shape[-1]) // 5 % x.shape[1])
    ),
    "tiny": lambda rng, x: x * 1e-12,
    "huge": lambda rng, x: x * 1e12,
    "not finite": lambda rng, x: _spoiled(rng, x, rng.choice([np.nan, np.inf])),
}


def _unused_features(rng, w):
    """Every other filter hardly reads the channels that "large features" enlarges."""
    w = w.copy()
    w[::2, ::29] *= rng.choice([0, 1e-9, 1e-4, 0.02])
    return w


WEIGHTS = {
    "plain": lambda rng, w: w,
    "positive": lambda rng, w: np.abs(w),
    "heavy tails": lambda rng, w: w * np.exp(rng.normal(0, 1, w.shape)),
    "masked taps": lambda rng, w: (
        w * np.where(rng.random(w.shape[2:]) < 0.4, rng.choice([0, 1e-6, 0.01, 0.03, 0.1]), 1)
    ),
    "pruned": lambda rng, w: w * (rng.random(w.shape) > rng.choice([0.02, 0.1, 0.5, 0.95])),
    "unused features": _unused_features,
    "weak kernels": lambda rng, w: (
        w * np.where(rng.random((*w.shape[:2], *[1] * (w.ndim - 2))) < 0.5, 0.02, 1)
    ),
    "one filter reads one channel": lambda rng, w: np.concatenate([w[:1] * _one_hot(rng, w[:1]), w[1:]]),
    "uneven channels": lambda rng, w: w * 10 ** (-6 * _by_channel(rng, w)),
    "uneven filters": lambda rng, w: w * 10 ** rng.uniform(-6, 0, (len(w), *[1] * (w.ndim - 1))),
}
