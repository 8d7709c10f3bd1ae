"""`conformance --random`: the graphs are valid, their bounds are tight, and planted faults shrink."""

import json

import numpy as np
import onnx
import pytest
from support.verifying import invoke

from sardonyx.testing import _random, get_target
from sardonyx.testing._conformance.suites import random_cases
from sardonyx.testing._layout import StoredCase

PLANTED = "backend:support.planted."
LARGE = [pytest.mark.heavy, pytest.mark.large]


@pytest.fixture(scope="module")
def cases():
    return [case.build() for case in random_cases(80, seed=0)]


def test_graphs_are_valid_and_follow_from_the_seed(cases):
    for case in cases:
        onnx.checker.check_model(case.model, full_check=True)
    assert (
        random_cases(4, seed=0)[3].build().model == cases[3].model != random_cases(4, seed=1)[3].build().model
    )
    shapes = [{str([x.shape for x in data.feeds.values()]) for data in case.data_sets} for case in cases]
    assert sum(len(each) > 1 for each in shapes) > 0.7 * len(cases)


def test_an_error_of_a_thousandth_is_outside_nearly_every_bound_in_float32(cases):
    noticed = [
        case.mismatch(data, name, np.asarray(want * np.float32(1.001))) is not None
        for case in cases
        for data in case.data_sets
        for name, want in data.expected.items()
        if want.dtype == np.float32 and want.any()
    ]
    assert sum(noticed) > 0.9 * len(noticed)


def test_shrinking_keeps_the_runs_that_a_stale_plan_needs():
    def fails(case):
        shapes = {str([x.shape for x in data.feeds.values()]) for data in case.data_sets}
        return len(shapes) > 1 and any(node.op_type == "Softmax" for node in case.model.graph.node)

    graph = _random.draw(_random.outline(0, opening=_random.openings.attention))
    least = _random.shrink(graph, fails).case()
    assert ([node.op_type for node in least.model.graph.node], len(least.data_sets)) == (["Softmax"], 2)
    assert all(x.size <= 2 for data in least.data_sets for x in data.feeds.values())
    least.check([get_target("reference").run(least.model, data.feeds) for data in least.data_sets])


def first_with(*operators):
    """The name of the first graph in which only the second operator reads the first."""
    for case in random_cases(500, seed=0):
        graph = case.build().model.graph
        values = {node.output[0] for node in graph.node if node.op_type == operators[0]}
        values -= {value.name for value in graph.output} if operators[1:] else set()
        if any(node.op_type == operators[-1] and values & {*node.input, *node.output} for node in graph.node):
            return case.name
    raise AssertionError(f"none of 500 graphs has {operators}")


@pytest.mark.parametrize(
    ("fault", "outcome", "operators"),
    [
        ("wrong_fusion", "wrong", ["Conv", "Relu"]),
        pytest.param("crashing_fusion", "crashed", ["MatMul", "Add"], marks=LARGE),
        pytest.param("hanging_softmax", "timeout", ["Softmax"], marks=LARGE),
    ],
)
def test_a_planted_fault_is_found_shrunk_and_saved(fault, outcome, operators, tmp_path):
    name, options = first_with(*operators), f"--target {PLANTED}{fault} --json"
    options += " --timeout 3" * (outcome == "timeout")
    result = invoke(f"conformance --random 500 -k {name} --save-failures {tmp_path} {options}")
    (found,) = json.loads(result.stdout)["results"]
    assert (result.exit_code, found["outcome"]) == (1, outcome)
    least = StoredCase.read(tmp_path / name)
    assert [node.op_type for node in least.model.graph.node] == operators
    assert all(x.size <= 9 for x in least.feeds.values())
    (again,) = json.loads(invoke(f"conformance --cases {tmp_path} {options}").stdout)["results"]
    assert again["outcome"] == outcome
    least.check([get_target("cpu").run(least.model, data.feeds) for data in least.data_sets])
