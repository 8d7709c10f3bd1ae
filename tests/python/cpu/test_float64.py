"""The vector forms of float64 functions, against long double."""

import numpy as np
import pytest
from support.one_node import one_node

import sardonyx as sx

EDGES = [
    0.0,
    5e-324,
    1e-300,
    1e-17,
    0.3465,
    0.3466,
    19.0,
    20.0,
    21.0,
    708.4,
    709.78,
    709.79,
    745.13,
    745.14,
    1e308,
]
# The exact function, and the manual's bound in units in the last place.
FUNCTIONS = {
    "Exp": (np.exp, 1.5),
    "Tanh": (np.tanh, 3),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "Sqrt": (np.sqrt, 0.501),
}


@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_the_error_is_within_its_bound(isa, op_type):
    function, bound = FUNCTIONS[op_type]
    rng = np.random.default_rng(0)
    sizes = [*EDGES, np.inf, np.nan, *rng.uniform(0, 750, 20_000), *np.exp(rng.uniform(-12, 3, 80_001))]
    x = np.concatenate([sizes, np.negative(sizes)])
    model, _ = one_node(op_type, [x])
    got = sx.load(model)(x)
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.longdouble))
        rounded = exact.astype(np.float64)
    is_plain = np.isfinite(rounded) & (exact != 0)
    np.testing.assert_array_equal(got[~is_plain], rounded[~is_plain])
    np.testing.assert_array_equal(np.signbit(got[rounded == 0]), np.signbit(rounded[rounded == 0]))
    assert np.max(abs(got[is_plain] - exact[is_plain]) / np.spacing(abs(rounded[is_plain]))) <= bound
