"""Some chains are compiled ahead, and short rows of the others go down the rows. Neither changes a bit."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.text_models import text_model

import sardonyx as sx

SLOPE, SHIFT = np.float32(1 / 6), np.float32(0.5)
GATE = "m = Mul (x, slope) a = Add (m, shift) c = Clip (a, low, high) "
CHAINS = {
    "hard swish": (GATE + "y = Mul (x, c)", lambda x, other, gate: x * gate),
    "another tensor": (GATE + "y = Mul (c, other)", lambda x, other, gate: gate * other),
    "a sum": (GATE + "y = Add (c, other)", lambda x, other, gate: gate + other),
    "a number": (GATE + "y = Mul (c, shift)", lambda x, other, gate: gate * SHIFT),
}


@pytest.mark.parametrize("slope_shape", ["one", "each row", "each column"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_gate_and_its_neighbours(isa, name, slope_shape):
    body, finish = CHAINS[name]
    rng = np.random.default_rng(0)
    for rows, columns in ((1, 5), (8, 16), (19, 24), (9, 27), (17, 83)):
        x, other = rng.standard_normal((2, rows, columns + 3), np.float32)[..., :columns] * 4
        x.flat[:5] = np.nan, np.inf, -np.inf, -0.0, -3
        x[-1, -1] = 3e38
        shape = {"one": (), "each row": (rows, 1), "each column": (columns,)}[slope_shape]
        slope = np.asarray(SLOPE * rng.integers(1, 4, shape), np.float32)
        constants = {"slope": slope, "shift": SHIFT, "low": np.float32(0), "high": np.float32(1)}
        model = text_model(body, {"x": x, "other": other})
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items()
        )
        with np.errstate(invalid="ignore"):
            want = finish(x, other, np.clip(x * slope + SHIFT, 0, 1))
        np.testing.assert_array_equal(sx.load(model)(x=x, other=other), want, strict=True)


@pytest.mark.parametrize("residual", ["Identity (c)", "Add (c, r)"])
def test_a_number_that_rounds_to_minus_zero_does_so_before_its_bound(isa, residual):
    feeds = {"x": np.full(64, -1e-9, np.float32), "r": np.full(64, -0.0, np.float16)}
    model = text_model(f"c = Cast <to = 10> (x) s = {residual} y = Relu (s)", feeds)
    fused, apart = (sx.load(model, optimize=optimize)(**feeds) for optimize in (True, False))
    assert fused.tobytes() == apart.tobytes()


@pytest.mark.parametrize("outlier", [-88, -104, 90, -np.inf, np.inf])
def test_an_interpreted_sigmoid_notices_one_outlier_anywhere_in_a_block(isa, outlier):
    count = 160
    x = np.where(np.eye(count, dtype=bool), outlier, np.linspace(-9, 9, count)).astype(np.float32)
    x[np.arange(count), (np.arange(count) + 16) % count] = np.nan  # in the outlier's lane
    alone = sx.load(text_model("y = Sigmoid (x)", {"x": x}))(x)
    chained = sx.load(text_model("s = Sigmoid (x) y = Add (s, s)", {"x": x}))(x)
    np.testing.assert_array_equal(chained, alone + alone, strict=True)


@pytest.mark.parametrize("ending", ["Identity (biased)", "Add (biased, other)", "Add (biased, scale)"])
@pytest.mark.parametrize("scale_shape", ["one", "each row", "each column"])
def test_sums_are_dequantized_step_by_step(isa, scale_shape, ending):
    body = "d = Sub (x, share) f = Cast <to = 1> (d) m = Mul (f, scale) biased = Add (m, bias) y = " + ending
    rng = np.random.default_rng(0)
    for rows, columns in ((1, 5), (8, 16), (19, 27), (17, 83)):
        x = rng.integers(-(2**31), 2**31, (rows + 1, columns), np.int32) >> rng.integers(
            0, 31, columns, np.int32
        )
        other = rng.standard_normal((rows + 1, columns), np.float32)
        other[:, :3] = np.nan, np.inf, -0.0
        shape = {"one": (), "each row": (rows, 1), "each column": (columns,)}[scale_shape]
        scale = np.asarray(rng.standard_normal(shape), np.float32)
        feeds = {"x": x[1:], "share": x[0], "scale": scale, "bias": other[0, ::-1], "other": other[1:]}
        want = np.float32(x[1:] - x[0]) * scale + feeds["bias"]
        if ending.startswith("Add"):
            want += other[1:] if "other" in ending else scale
        np.testing.assert_array_equal(sx.load(text_model(body, feeds))(**feeds), want, strict=True)
