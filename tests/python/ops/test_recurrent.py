"""Recurrent layers and linear attention, at the sizes where their kernels change course."""

import numpy as np
import pytest
from support.one_node import NODE, freeze, one_node, run_node
from support.peers import assert_agrees, normal

import sardonyx as sx
from sardonyx.testing import assert_close, get_target

pytestmark = pytest.mark.targets("cpu", "cuda*")

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]


def layer(op_type, steps, batch, hidden, directions=1, lengths=None, dtype=np.float32):
    rows, state = GATES[op_type] * hidden, (directions, batch, hidden)
    inputs = [
        normal(steps, batch, 5),
        normal(directions, rows, 5, scale=0.5),
        normal(directions, rows, hidden, scale=hidden**-0.5),
        normal(directions, 2 * rows),
        None,
        normal(*state),
    ]
    if op_type == "LSTM":
        inputs += [normal(*state, seed=1), normal(directions, 3 * hidden)]
    inputs = [x if x is None else x.astype(dtype) for x in inputs]
    inputs[4] = None if lengths is None else np.array(lengths, np.int32)
    return inputs, 3 if op_type == "LSTM" else 2


@pytest.mark.parametrize(("batch", "hidden"), [(1, 1), (2, 17), (1, 200), (5, 40), (13, 8), (101, 33)])
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
@pytest.mark.parametrize(("op_type", "attributes"), CELLS)
def test_layer(target, op_type, attributes, direction, batch, hidden):
    lengths = np.arange(batch) % 3 + 1 if direction == "bidirectional" else None
    inputs, outputs = layer(op_type, 3, batch, hidden, 1 + (direction == "bidirectional"), lengths)
    assert_agrees(
        target, "onnxruntime", op_type, inputs, outputs, direction=direction, hidden_size=hidden, **attributes
    )


ACTIVATIONS = {
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Affine": lambda x: 0.25 * x + 0.5,
    "LeakyRelu": lambda x: np.where(x < 0, 0.25 * x, x),
    "ThresholdedRelu": lambda x: np.where(x < 0.25, 0, x),
    "ScaledTanh": lambda x: 0.25 * np.tanh(0.5 * x),
    "HardSigmoid": lambda x: np.clip(0.25 * x + 0.5, 0, 1),
    "Elu": lambda x: np.where(x < 0, 0.25 * np.expm1(x), x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Softplus": lambda x: np.log1p(np.exp(x)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(target, name, dtype):
    x = np.linspace(-4, 4, 33, dtype=dtype).reshape(1, 33, 1)
    weight = np.ones((1, 1, 1), dtype)
    attributes = {"activations": [name], "activation_alpha": [0.25], "activation_beta": [0.5], "clip": 3.0}
    y = run_node(target, "RNN", [x, weight, weight], hidden_size=1, **attributes)
    assert_close(y.ravel(), ACTIVATIONS[name](np.clip(x, -3, 3)).ravel())


def test_one_model_serves_every_length_with_the_same_bits_on_any_thread_count(target):
    model, feeds = one_node("LSTM", *layer("LSTM", 9, 1, 130), hidden_size=130)
    x = freeze(model, feeds, keep=["x0"])["x0"]
    alone, shared = target.load(model, threads=1), target.load(model, threads=3)
    for steps in (9, 1, 4):
        got = shared.run({"x0": x[:steps]})
        assert_close(got, get_target("onnxruntime").run(model, {"x0": x[:steps]}), rtol=1e-5, atol=1e-5)
        assert_close(got, alone.run({"x0": x[:steps]}), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("steps", "lengths"), [(0, None), (2, [0, 0])])
def test_without_steps_the_state_is_unchanged(target, steps, lengths, dtype):
    inputs, outputs = layer("LSTM", steps, 2, 3, lengths=lengths, dtype=dtype)
    got = run_node(target, "LSTM", inputs, outputs, hidden_size=3)
    assert_close(got, [np.zeros((steps, 1, 2, 3), dtype), inputs[5], inputs[6]], rtol=0, atol=0)


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_out_of_range_names_the_node(target, length):
    with pytest.raises(sx.InputError, match=f"'{NODE}'"):
        run_node(target, "GRU", *layer("GRU", 3, 2, 3, lengths=[1, length]), hidden_size=3)


@pytest.mark.parametrize(("queries", "keys", "values"), [(2, 2, 0), (6, 2, 0), (2, 2, 4)])
@pytest.mark.parametrize(
    ("rule", "tokens", "width"), [("linear", 1, 3), ("gated_delta", 5, 70), ("gated", 0, 4)]
)
def test_linear_attention(target, rule, tokens, width, queries, keys, values):
    heads, depth = values or keys, 5
    inputs = [
        normal(2, tokens, queries * depth),
        normal(2, tokens, keys * depth, scale=0.4, seed=1),
        normal(2, tokens, heads * width, seed=2),
        normal(2, heads, depth, width),
        -abs(normal(2, tokens, heads * depth, seed=3)) if "gated" in rule else None,
        abs(normal(2, tokens, heads, scale=0.5)) if "delta" in rule else None,
    ]
    counts = {"q_num_heads": queries, "kv_num_heads": keys, "v_num_heads": values}
    assert_agrees(target, "reference", "LinearAttention", inputs, 3, opset=29, update_rule=rule, **counts)


@pytest.mark.parametrize("length", [0, 1, 9])
@pytest.mark.parametrize("has_past", [False, True])
def test_causal_conv(target, has_past, length):
    inputs = [normal(2, 5, length), normal(5, 1, 3), normal(5), normal(2, 5, 4) if has_past else None]
    assert_agrees(
        target, "reference", "CausalConvWithState", inputs, 2, opset=29, dilation=2, activation="silu"
    )
