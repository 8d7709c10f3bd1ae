"""The values under a mask are not the array's, so each way in refuses them."""

import numpy as np
import onnx
import pytest
from support.ort_models import model

import sardonyx as sx
import sardonyx.ort
from sardonyx.testing import assert_close, get_target, verify

NEG = "g (float[2] x) => (float[2] y) { y = Neg (x) }"


class Variable:
    """As netCDF's."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def as_text(x):
    session = sardonyx.ort.InferenceSession(model("g (string[2] x) => (string[2] y) { y = Identity (x) }"))
    return session.run(None, {"x": x.astype(object)})


def from_a_custom_op(x):
    text = '<ir_version: 10, opset_import: ["my": 1]> g (float[2] x) => (float[2] y) { y = my.F (x) }'
    operator = sx.CustomOp("my", "F", lambda _: x, ["float32"])
    return sx.load(onnx.parser.parse_model(text), custom_ops=[operator])(x.data)


WAYS = {
    "bits": lambda x: sardonyx.ort.OrtValue.ortvalue_from_numpy_with_onnx_type(x, onnx.TensorProto.INT32),
    "packed bits": lambda x: sardonyx.ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
        x, onnx.TensorProto.INT4
    ),
    "__array__": lambda x: sx.Tensor(Variable(x)),
    "text": as_text,
    "custom op": from_a_custom_op,
    "peer": lambda x: get_target("reference").run(model(NEG), {"x": x}),
    "verify": lambda x: verify(model(NEG), {"x": x}, against="reference", isolate=False),
    "assert_close": lambda x: assert_close(x, x.data),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_mask_is_refused_unless_it_hides_nothing(way):
    WAYS[way](np.ma.array(np.float32([1, 2]), mask=[0, 0]))
    with pytest.raises(sx.InputError, match="masked values"):
        WAYS[way](np.ma.array(np.float32([1, 2]), mask=[0, 1]))
