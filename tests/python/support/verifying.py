"""Small models for the tests of `verify`, and two ways to call it."""

import functools

import numpy as np
import onnx
from onnx import numpy_helper
from typer.testing import CliRunner

import sardonyx as sx
from sardonyx._cli import app

FAULTY = "backend:support.faulty_backend"
X = {"x": np.random.default_rng(0).standard_normal((4, 8), np.float32)}

# A process for each engine costs a second, and only the tests of crashes and hangs need one.
verify = functools.partial(sx.verify, isolate=False, threads=1)


def invoke(line):
    return CliRunner().invoke(app, line, catch_exceptions=False)


def parse(body, signature="(float[4, 8] x) => (float[4, 8] y)", **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {signature} {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


def chain(*names, op="Sin"):
    values = ["x", *(f"v{index}" for index in range(len(names) - 1)), "y"]
    return parse(" ".join(f'["{name}"] {values[i + 1]} = {op}({values[i]})' for i, name in enumerate(names)))
