"""A graph that NumPy evaluates, at several input sizes, while it is being built.

A node that is invalid at any of the sizes is turned down, so whoever builds need not reason about shapes.
Each value carries a bound on how far a right answer may lie from NumPy's: 0 if every bit is fixed.
A node whose bound would let any answer pass, as where rounding meets a discontinuity, is turned down too.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sardonyx.testing._matrix.compare import assert_same_form, tolerance
from sardonyx.testing._matrix.dtypes import code, convert, is_float, parse, wide

OPSET = 24
MOST_ELEMENTS = 30_000
MOST_AXES = 5


class Unsuitable(Exception):
    pass


@dataclass(eq=False)
class Value:
    name: str
    arrays: list  # one for each run
    error: float = 0.0

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def largest(self):
        magnitudes = (np.abs(each.astype(np.float64)) for each in self.arrays)
        return max(float(each.max(initial=0, where=np.isfinite(each))) for each in magnitudes)

    @property
    def is_finite(self):
        return all(np.isfinite(wide(each)).all() for each in self.arrays)

    @property
    def is_whole(self):
        return all(np.all(wide(each) % 1 == 0) for each in self.arrays)

    def size(self, axis):
        """The length of an axis, which must be the same in every run."""
        sizes = {each.shape[axis] for each in self.arrays}
        if len(sizes) > 1:
            raise Unsuitable
        return sizes.pop()

    def longest(self, axis):
        return max(each.shape[axis] for each in self.arrays)

    def check(self, got, run):
        want = self.arrays[run]
        assert_same_form(got, want, self.name)
        if not self.error:
            np.testing.assert_array_equal(wide(got), wide(want), self.name)
        else:
            assert self.error < math.inf
            np.testing.assert_allclose(wide(got), wide(want), rtol=0, atol=self.error, err_msg=self.name)


@functools.cache
def allowed_dtypes(op_type, index):
    formals = onnx.defs.get_schema(op_type, OPSET).inputs
    return {parse(type).dtype for type in formals[min(index, len(formals) - 1)].types}


class TracedGraph:
    def __init__(self, runs):
        self.runs = runs
        self.largest_error = math.inf  # of a new value, as a share of its size
        self.inputs, self.results = [], []
        self._graph = onnx.GraphProto(name="traced")

    def input(self, dims, arrays):
        value = Value(f"x{len(self.inputs)}", arrays)
        self._graph.input.append(helper.make_tensor_value_info(value.name, code(value.dtype), dims))
        self.inputs.append(value)
        return value

    def constant(self, array, dtype=np.int64):
        value = Value(f"c{len(self._graph.initializer)}", [convert(array, np.dtype(dtype))] * self.runs)
        self._graph.initializer.append(numpy_helper.from_array(value.arrays[0], value.name))
        return value

    def add(self, op_type, inputs, formula, *, dtype=None, gain=1.0, rounds=0.0, **attributes):
        """`formula` gets widened arrays. An error in the inputs grows by at most `gain`.

        `rounds` is the magnitude of the terms whose rounding the spec leaves open, or 0 if there are none.
        """
        if any(x.dtype not in allowed_dtypes(op_type, index) for index, x in enumerate(inputs)):
            raise Unsuitable
        dtype = np.dtype(inputs[0].dtype if dtype is None else dtype)
        try:
            with np.errstate(all="ignore"):
                runs = zip(*(x.arrays for x in inputs), strict=True)
                arrays = [convert(formula(*map(wide, operands)), dtype) for operands in runs]
        except (ValueError, IndexError) as error:
            raise Unsuitable from error
        if any(each.size > MOST_ELEMENTS or each.ndim > MOST_AXES for each in arrays):
            raise Unsuitable
        value = Value(f"v{len(self.results)}", arrays)
        if not value.is_finite and all(x.is_finite for x in inputs):
            raise Unsuitable
        inherited = sum(x.error for x in inputs)
        if (inherited and gain) or rounds:
            value.error = (inherited and gain * inherited) + tolerance(dtype) * max(rounds, value.largest)
            if not (is_float(dtype) and value.error < self.largest_error * max(1, value.largest)):
                raise Unsuitable
        names = [x.name for x in inputs]
        self._graph.node.append(
            helper.make_node(op_type, names, [value.name], f"{value.name}_node", **attributes)
        )
        self.results.append(value)
        return value

    def unused(self):
        used = {name for node in self._graph.node for name in node.input}
        return [value for value in self.results if value.name not in used]

    def model(self, outputs):
        model = helper.make_model(self._graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=11)
        for value in outputs:
            model.graph.output.append(helper.make_tensor_value_info(value.name, code(value.dtype), None))
        return model

    def check(self, target, outputs, **options):
        """Loads the model once and runs it at each size, then at the first again."""
        model = self.model(outputs)
        try:
            loaded = target.load(model, **options)
            for run in [*range(self.runs), 0]:
                got = loaded.run({value.name: value.arrays[run] for value in self.inputs})
                for value in outputs:
                    value.check(got[value.name], run)
        except Exception as error:
            error.add_note(f"with {options} in\n{onnx.printer.to_text(model)}")
            raise
