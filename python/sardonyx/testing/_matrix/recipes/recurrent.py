"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..builder import Builder
from ..dtypes import Array, wide
from ..formulas.scalar import sigmoid
from ..registry import recipe

STEPS, BATCH, FEATURES, HIDDEN = 4, 3, 5, 6
ALPHA, BETA = 0.25, 0.375

_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "HardSigmoid": lambda x: np.clip(ALPHA * x + BETA, 0, 1),
}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _step(
    op_type: str, x: Array, state: list[Array], weights: dict[str, Array], attributes: dict[str, Any]
) -> list[Array]:
    """One row's next state: [hidden], or [hidden, cell] for LSTM."""
    functions = [_ACTIVATIONS[name] for name in attributes.get("activations", _DEFAULTS[op_type])]
    bound, gates = attributes.get("clip", np.inf), _GATES[op_type]

    def activate(which: int, value: Array) -> Any:
        return functions[which](np.clip(value, -bound, bound))

    hidden, recurrence = state[0], weights["R"].reshape(gates, HIDDEN, HIDDEN)
    input_bias, hidden_bias = weights.get("B", np.zeros(2 * gates * HIDDEN)).reshape(2, gates, HIDDEN)
    from_input = (weights["W"] @ x).reshape(gates, HIDDEN) + input_bias
    from_hidden = recurrence @ hidden + hidden_bias
    total = from_input + from_hidden
    if op_type == "RNN":
        return [activate(0, total[0])]
    if op_type == "GRU":
        update, reset = activate(0, total[:2])
        if attributes.get("linear_before_reset"):
            recalled = reset * from_hidden[2]
        else:
            recalled = recurrence[2] @ (reset * hidden) + hidden_bias[2]
        return [(1 - update) * activate(1, from_input[2] + recalled) + update * hidden]
    peepholes = weights.get("P", np.zeros(3 * HIDDEN)).reshape(3, HIDDEN)
    admit = activate(0, total[0] + peepholes[0] * state[1])
    keep = 1 - admit if attributes.get("input_forget") else activate(0, total[2] + peepholes[2] * state[1])
    cell = keep * state[1] + admit * activate(1, total[3])
    return [activate(0, total[1] + peepholes[1] * cell) * functions[2](cell), cell]


def _run(op_type: str, inputs: dict[str, Array], attributes: dict[str, Any]) -> list[Array]:
    """Y and the final states, time first. Each row stops at its own length."""
    given = {name: wide(value) for name, value in inputs.items()}
    directions = len(given["W"])
    names = ["initial_h", "initial_c"][: 1 + (op_type == "LSTM")]
    states = np.stack([given.get(name, np.zeros((directions, BATCH, HIDDEN))) for name in names])
    y = np.zeros((STEPS, directions, BATCH, HIDDEN))
    for direction, row in np.ndindex(directions, BATCH):
        weights = {name: given[name][direction] for name in "WRBP" if name in given}
        times = range(given["sequence_lens"][row] if "sequence_lens" in given else STEPS)
        for time in times[::-1] if direction or attributes.get("direction") == "reverse" else times:
            state = list(states[:, direction, row])
            states[:, direction, row] = _step(op_type, given["X"][time, row], state, weights, attributes)
            y[time, direction, row] = states[0, direction, row]
    return [y, *states]


@recipe("RNN", "GRU", "LSTM")
def recurrent(b: Builder) -> None:
    rows = _GATES[b.op_type] * HIDDEN

    def add(complete: bool, **attributes: Any) -> None:
        count = 2 if attributes.get("direction") == "bidirectional" else 1
        shapes: dict[str, Any] = {"W": (count, rows, FEATURES), "R": (count, rows, HIDDEN)}
        if complete:
            state = (count, BATCH, HIDDEN)
            shapes |= b.known(B=(count, 2 * rows), initial_h=state, initial_c=state, P=(count, 3 * HIDDEN))
        inputs = {name: b.data(*shape, low=-0.5, high=0.5) for name, shape in shapes.items()}
        inputs["X"] = b.data(STEPS, BATCH, FEATURES, low=-2, high=2)
        if complete:
            inputs["sequence_lens"] = np.array([3, STEPS, 1])
        outputs = _run(b.op_type, inputs, attributes)
        if attributes.get("layout"):
            inputs |= {n: x.swapaxes(0, 1) for n, x in inputs.items() if n in ("X", "initial_h", "initial_c")}
            outputs = [np.moveaxis(output, -2, 0) for output in outputs]
        arguments = inputs | attributes | b.known(hidden_size=HIDDEN, output_sequence=1)
        # The state may be rounded at every step.
        b.node([], tuple(outputs), slack=STEPS, **arguments)

    add(False)
    add(True, direction="bidirectional", **b.known(linear_before_reset=1))
    # With coupled gates the cell stays under the clip, so it is moot whether the clip applies to it.
    activations = ["HardSigmoid", "Softsign", "Tanh"][: len(_DEFAULTS[b.op_type])]
    custom = {"activations": activations, "activation_alpha": [ALPHA], "activation_beta": [BETA], "clip": 1}
    add(True, direction="reverse", **custom, **b.known(input_forget=1))
    if b.has("layout"):
        add(True, direction="bidirectional", layout=1)
