"""Whole networks with dynamic shapes on the CUDA target."""

import re

import numpy as np
import pytest
from onnx import numpy_helper
from samples import catalog
from support.text_models import ints, text_model

import sardonyx as sx

pytestmark = pytest.mark.targets("cuda", "cuda-sim")

CNN = """
    c1 = Conv <pads = [1, 1, 1, 1]> (x, w1)  n1 = BatchNormalization(c1, g, b, b, v)  r1 = Relu(n1)
    p1 = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (r1)
    c2 = Conv <group = 16, pads = [1, 1, 1, 1]> (p1, w2, b)  r2 = HardSwish(c2)
    c3 = Conv(r2, w3, b)  s3 = Add(c3, p1)
    p2 = GlobalAveragePool(s3)  f = Flatten(p2)  l = Gemm <transB = 1> (f, w4)  y = Softmax(l)
"""
CNN_WEIGHTS = {
    "w1": (16, 3, 3, 3),
    "w2": (16, 1, 3, 3),
    "w3": (16, 16, 1, 1),
    "w4": (10, 16),
    "g": (16,),
    "b": (16,),
}

TRANSFORMER = f"""
    {ints("heads", [0, 0, 2, 8])} {ints("merged", [0, 0, 16])} {ints("zero", [0])} {ints("middle", [1, 2])}
    length = Shape <start = 1> (x)  p = Slice(positions, zero, length)  t = Gather(words, x)  e = Add(t, p)
    h = LayerNormalization(e, g, b)
    q0 = MatMul(h, wq)  q1 = Reshape(q0, heads)  q = Transpose <perm = [0, 2, 1, 3]> (q1)
    k0 = MatMul(h, wk)  k1 = Reshape(k0, heads)  k = Transpose <perm = [0, 2, 3, 1]> (k1)
    u0 = MatMul(h, wv)  u1 = Reshape(u0, heads)  u = Transpose <perm = [0, 2, 1, 3]> (u1)
    padding = Equal(x, zero)  m0 = Cast <to = 1> (padding)  m1 = Unsqueeze(m0, middle)
    low = Constant <value_float = -10000.0> ()  mask = Mul(m1, low)
    s0 = MatMul(q, k)  s1 = Add(s0, mask)  s = Softmax(s1)
    a0 = MatMul(s, u)  a1 = Transpose <perm = [0, 2, 1, 3]> (a0)  a = Reshape(a1, merged)  r = Add(a, e)
    f0 = MatMul(r, up)  f1 = Gelu(f0)  f2 = MatMul(f1, down)  f3 = Add(f2, r)
    y = LayerNormalization(f3, g, b)
"""
TRANSFORMER_WEIGHTS = {
    "words": (50, 16),
    "positions": (80, 16),
    "g": (16,),
    "b": (16,),
    "up": (16, 48),
    "down": (48, 16),
}
TRANSFORMER_WEIGHTS |= dict.fromkeys(["wq", "wk", "wv"], (16, 16))


@pytest.mark.parametrize(
    ("body", "weights", "dtype", "shapes"),
    [
        (CNN, CNN_WEIGHTS, np.float32, [(2, 3, 12, 10), (1, 3, 7, 15), (2, 3, 12, 10)]),
        (TRANSFORMER, TRANSFORMER_WEIGHTS, np.int64, [(2, 9), (1, 70), (3, 1)]),
    ],
    ids=["cnn", "transformer"],
)
def test_a_network_stays_on_the_device_at_every_size(target, body, weights, dtype, shapes):
    random = np.random.default_rng(0)
    source = text_model(body, {"x": np.zeros(shapes[0], dtype)}, dynamic=True)
    arrays = {name: random.normal(0, 0.3, shape) for name, shape in weights.items()} | {
        "v": random.uniform(1, 2, 16)
    }
    source.graph.initializer.extend(
        numpy_helper.from_array(x.astype(np.float32), name) for name, x in arrays.items()
    )
    model, oracle = sx.load(source, target=target), sx.load(source)
    for shape in shapes:
        feeds = {"x": random.uniform(0, 5, shape).astype(dtype)}
        sx.testing.assert_close(model.run(feeds)["y"], oracle.run(feeds)["y"], rtol=1e-4, atol=1e-5)
        assert "host" not in model.explain(feeds)


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "expected"), [("resnet50", "Conv"), ("minilm-1x16", "Attention")])
def test_a_real_model_has_no_host_step(target, name, expected):
    try:
        path, feeds = catalog.model_path(catalog.CASES[name].model), catalog.CASES[name].feeds()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    model = sx.load(path, target=target)
    places = re.findall(r"^ +\d+ +\[(.*?)\] (\w+)", model.explain(feeds), re.MULTILINE)
    assert {place.removesuffix(":0") for place, _ in places} == {target}
    assert expected in {primitive for _, primitive in places}
    for got, want in zip(model.run(feeds).values(), sx.load(path).run(feeds).values(), strict=True):
        sx.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
