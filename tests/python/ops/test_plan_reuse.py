"""A new batch size or length reuses the plan, and gives NumPy's answer."""

import numpy as np
import pytest
from support.text_models import ints, text_model

import sardonyx as sx

CONSTANTS = (
    ints("zero", [0]) + ints("one", [1]) + ints("two", [2]) + ints("last", [-1]) + ints("far", [2**63 - 1])
)
CONSTANTS += ints("never", [-(2**63)]) + "n = Shape <end = 1> (x) m = Shape <start = 1, end = 2> (x) "
CONSTANTS += "first = Squeeze (zero) step = Squeeze (one) length = Squeeze (m) "

CASES = {
    "Reshape": (
        "s = Concat <axis = 0> (n, last, two) y = Reshape (x, s)",
        lambda x: x.reshape(len(x), -1, 2),
    ),
    "Flatten": ("t = Transpose (x) y = Flatten <axis = 2> (t)", lambda x: x.T.reshape(-1, len(x))),
    "Slice": ("y = Slice (x, one, last, one)", lambda x: x[:, 1:-1]),
    "Slice_strided": ("y = Slice (x, one, far, one, two)", lambda x: x[:, 1::2]),
    "Slice_reversed": ("y = Slice (x, last, never, one, last)", lambda x: x[:, ::-1]),
    "Split": ("a, y = Split <axis = 1, num_outputs = 2> (x)", lambda x: np.array_split(x, 2, 1)[1]),
    "Tile": ("r = Concat <axis = 0> (one, n, two) y = Tile (x, r)", lambda x: np.tile(x, (1, len(x), 2))),
    "Expand": (
        "g = Gather <axis = 1> (x, last) s = Shape (x) y = Expand (g, s)",
        lambda x: np.broadcast_to(x[:, -1:], x.shape),
    ),
    "ConstantOfShape": ("s = Shape (x) y = ConstantOfShape (s)", np.zeros_like),
    "Range": ("y = Range (first, length, step)", lambda x: np.arange(x.shape[1])),
    "Trilu": ("y = Trilu (x)", np.triu),
    "Concat": ("y = Concat <axis = 1> (x, x)", lambda x: np.concatenate([x, x], 1)),
    **{
        f"Pad_{mode}": (
            f'p = Concat <axis = 0> (one, two) y = Pad <mode = "{mode}"> (x, p, "", one)',
            lambda x, mode=mode: np.pad(x, [(0, 0), (1, 2), (0, 0)], mode),
        )
        for mode in ("constant", "reflect", "edge", "wrap")
    },
    "TopK": ("y, i = TopK <axis = 1> (x, m)", lambda x: -np.sort(-x, 1)),
    "NonZero": ("r = Relu (x) y = NonZero (r)", lambda x: np.argwhere(x > 0).T),
    "Unique": ("y = Unique (x)", np.unique),
    "Scan": (
        "y = Scan (x) <num_scan_inputs = 1, body = b (float[] a) => (float[] r) { r = Neg (a) }>",
        np.negative,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_new_sizes_need_no_new_plan(name):
    body, formula = CASES[name]
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(n, m, 4)).astype(np.float32) for n, m in [(3, 5), (2, 8), (7, 7), (5, 90)]]
    model = sx.load(text_model(CONSTANTS + body, {"x": arrays[0]}, dynamic=True))
    counts = set()
    for x in arrays:
        np.testing.assert_array_equal(model(x), formula(x), strict=True)
        counts.add(model.lowerings)
    assert len(counts) == 1
