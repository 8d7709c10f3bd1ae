"""What a plan keeps: neither the nodes that its passes replaced, nor weights that another plan has."""

import sys

import pytest
from support.fresh_process import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc and /proc about memory")

START = """
import onnx
from support.soak import memory
from support.text_models import text_model
"""


def test_a_plan_keeps_little_of_the_nodes_that_it_fused():
    code = """
steps = " ".join(f"x{i + 1} = HardSwish (x{i})" for i in range(2000))
feeds = {"x0": np.ones((2, 3, 4, 5), np.float32)}
model = sx.load(text_model(steps, feeds, ["x2000"]), threads=1)
before = memory()[1]
model.run(feeds)
print((memory()[1] - before) / 2000)
"""
    assert float(run_python(START + code)) < 5000  # bytes for each node


def test_a_second_plan_finds_the_weights_that_were_folded_joined_and_packed():
    code = """
body = " ".join(f"n{p} = Neg (w{p}) {p} = MatMul (x, n{p})" for p in "qkv")
body += " s = Concat <axis = 0> (q, k, v) y = Squeeze (s)"
one, two = (np.ones((1, rows, 1024), np.float32) for rows in (1, 2))
proto = text_model(body, {"x": one}, dynamic=True)
for scale, p in enumerate("qkv"):
    weights = np.full((1024, 1024), scale, np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{p}"))
proto.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 1024
model = sx.load(proto, threads=1)
assert model(one).shape == (3, 1024)
model.trim()
before = memory()[0]
assert model(two)[:, 1, 0].tolist() == [0, -1024, -2048]
assert "float32[1, 2, 3072]" in model.explain({"x": two})
model.trim()
print(memory()[0] - before)
"""
    assert int(run_python(START + code)) < 4e6  # of 12 MB
