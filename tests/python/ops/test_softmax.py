"""Softmax and LogSoftmax when they are spelled out, and log-probabilities close to zero."""

import numpy as np
import onnx
import pytest
from support.one_node import one_node
from support.peers import normal

import sardonyx as sx
from sardonyx.testing import assert_close

pytestmark = pytest.mark.targets("cpu", "cuda*")


def spelled(last, max_axis, sum_axis):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 13]>
        g (float[n, 3, 3] x) => (y) <int64[1] axes = {{{sum_axis}}}> {{
            largest = ReduceMax <axes=[{max_axis}]> (x)
            shifted = Sub (x, largest)
            raised = Exp (shifted)
            total = ReduceSum (raised, axes)
            offset = Log (total)
            y = {last}
        }}""")


@pytest.mark.parametrize(("max_axis", "sum_axis"), [(0, 0), (1, 1), (2, 2), (1, 2)])
@pytest.mark.parametrize("last", ["Div (raised, total)", "Sub (shifted, offset)", "Sub (x, offset)"])
def test_only_the_whole_formula_becomes_one_kernel(target, last, max_axis, sum_axis):
    x = normal(3, 3, 3)
    shifted = x - x.max(max_axis, keepdims=True)
    total = np.exp(shifted).sum(sum_axis, keepdims=True)
    want = np.exp(shifted) / total if "Div" in last else (x if "(x" in last else shifted) - np.log(total)
    model = sx.load(spelled(last, max_axis, sum_axis), target=target)
    assert_close(model(x), want)
    assert ("] Softmax" in model.explain({"x": x})) == (max_axis == sum_axis and "(x" not in last)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("length", [2, 37, 1500])
def test_a_near_certain_class_keeps_its_log_probability(target, length, optimize):
    x = np.full((2, length), -30, np.float32)
    x[0, -1] = x[1, 0] = x[1, 1] = 0
    want = x - np.log1p([[(length - 1) * np.exp(-30)], [1 + (length - 2) * np.exp(-30)]])
    y = target.run(*one_node("LogSoftmax", [x]), optimize=optimize)["y0"]
    assert_close(y, want.astype(np.float32), rtol=1e-5, atol=0)
