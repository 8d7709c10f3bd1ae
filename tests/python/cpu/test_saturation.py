"""Without a dot product, x86 multiplies small codes by an instruction that saturates, and mends the sums."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.text_models import text_model

import sardonyx as sx

CONVOLUTIONS = {
    "dense rows": ((37, 64, 1, 1), ""),
    "short rows": ((5, 36, 1, 1), ""),
    "a ragged depth": ((70, 203, 1, 1), ""),
    "windows": ((24, 40, 3, 3), "<strides = [2, 1], pads = [1, 2, 0, 1]>"),
    "groups": ((51, 34, 2, 1), "<group = 3>"),
}


def convolve(weights, attributes, x):
    """The result and its `explain`, and the same sums in float64."""
    results = []
    for operator, w, image in (("ConvInteger", weights, x), ("Conv", np.float64(weights), np.float64(x))):
        source = text_model(f"y = {operator} {attributes} (x, w)", {"x": image})
        source.graph.initializer.append(numpy_helper.from_array(w, "w"))
        model = sx.load(source)
        results += [model(image), model.explain({"x": image})]
    return results[:3]


@pytest.mark.parametrize("share", [0, 0.001, 0.05, 0.2, 1, "one row", "all but the sampled rows"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_sums_are_exact_however_many_codes_are_large(isa, monkeypatch, name, share):
    monkeypatch.setenv("SARDONYX_FEATURES", "none")
    shape, attributes = CONVOLUTIONS[name]
    rng = np.random.default_rng(0)
    weights = rng.choice(np.int8([-128, -128, 127, 127, -3, 90]), shape)
    x = rng.integers(0, 100, (2, 9, 11, shape[1] * (3 if name == "groups" else 1)), np.uint8)
    pairs = x.reshape(-1, 2)
    if share == "one row":
        x[1, 4, 5] = 255
    elif share == "all but the sampled rows":
        x.reshape(-1, x.shape[-1])[np.arange(198) % 13 > 0] = 255
    else:
        loud = rng.random(len(pairs)) < share
        pairs[loud] = rng.choice(
            np.uint8([[255, 255], [255, 2], [1, 255], [128, 129], [128, 128]]), loud.sum()
        )
    got, lines, want = convolve(weights, attributes, x.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(got, want)
    assert ("uint8 by int8" in lines) == (isa in ("avx2", "avx512"))
