"""Values that make no tensor are an InputError on each way in."""

import numpy as np
import pytest
from support.ort_models import model

import sardonyx as sx
import sardonyx.backend
from sardonyx.ort import InferenceSession, OrtValue
from sardonyx.testing import get_target


def identity(declared="float[n, 2]"):
    return model(f"g ({declared} x) => ({declared} y) {{ y = Identity (x) }}")


def peer(name):
    def run(x):
        if reason := get_target(name).unavailable:
            pytest.skip(reason)
        return get_target(name).run(identity(), {"x": x})["y"]

    return run


FEEDS = {
    "run": lambda x: sx.load(identity())(x),
    "verify": lambda x: sx.verify(identity(), {"x": x}, isolate=False),
    "convert": lambda x: sx.convert(identity(), "float16", data=[{"x": x}]),
    "session": lambda x: InferenceSession(identity()).run(None, {"x": x}),
    "backend": lambda x: sardonyx.backend.run_model(identity(), [x]),
    **{name: peer(name) for name in ("reference", "onnxruntime", "openvino", "backend:sardonyx.backend")},
}
RAGGED = pytest.mark.parametrize(
    "x", [[[1.0, 2.0], [3.0]], [np.ones(2), np.ones(1)]], ids=["lists", "arrays"]
)


@RAGGED
@pytest.mark.parametrize("way", FEEDS)
def test_a_ragged_feed_is_named(way, x):
    with pytest.raises(sx.InputError, match=r"input 'x' must be float32.*not ragged"):
        FEEDS[way](x)


@pytest.mark.parametrize("name", ["reference", "onnxruntime", "openvino"])
def test_a_peer_takes_a_list_that_is_not_ragged(name):
    np.testing.assert_array_equal(FEEDS[name]([[1, 2]]), np.float32([[1, 2]]), strict=True)


@RAGGED
@pytest.mark.parametrize(
    ("make", "subject"),
    [
        (OrtValue.ortvalue_from_numpy, ""),
        (lambda x: OrtValue.ortvalue_from_numpy_with_onnx_type(x, 11), ""),
        (lambda x: InferenceSession(identity()).io_binding().bind_cpu_input("x", x), "input 'x'"),
    ],
    ids=["value", "bits", "binding"],
)
def test_a_ragged_ortvalue(make, subject, x):
    with pytest.raises(sx.InputError, match=f"{subject}.*not ragged"):
        make(x)


@pytest.mark.parametrize(
    ("declared", "x"),
    [
        ("float[n, 2]", None),
        ("float[n, 2]", [[1, None]]),
        ("float[n, 2]", [[1j, 2]]),
        ("float[n, 2]", np.array([np.ones(2), np.ones(1)], object)),
        ("int64[n, 2]", [[2**70, 1]]),
        ("int64[n, 2]", [[np.nan, 1]]),
        ("string[n, 2]", [["a", "b"], ["c"]]),
        ("seq(float[n])", [[[1.0], [2.0, 3.0]]]),
        ("seq(float[n])", 3.0),
        ("seq(float[n])", None),
    ],
    ids=str,
)
def test_verify_refuses_a_feed_in_the_words_of_run(declared, x):
    with pytest.raises(sx.InputError) as ours:
        sx.load(identity(declared))(x)
    with pytest.raises(sx.InputError) as verified:
        sx.verify(identity(declared), {"x": x}, isolate=False)
    assert str(verified.value) == str(ours.value)
