"""ai.onnx.ml where its spec is silent, against ONNX Runtime; and models that are not valid."""

import operator

import numpy as np
import pytest
from support.one_node import NODE, one_node
from support.text_models import f32

import sardonyx as sx
from sardonyx.testing import assert_close, get_target

pytestmark = pytest.mark.targets("cpu", "cuda*")

X = np.random.default_rng(0).normal(size=(300, 2)).astype(np.float32)
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [1, 0, 0],
    "nodes_values": [0.25, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "class_treeids": [0, 0],
    "class_nodeids": [1, 2],
    "class_ids": [0, 0],
    "class_weights": [0.125, 0.75],
    "classlabels_int64s": [0, 1],
}
LINEAR = {"coefficients": [0.05, 0.1, 0.0, 0.0, -0.1, 0.02], "classlabels_ints": [4, 5, 6]}
MACHINE = {
    "support_vectors": [1.0, 0.0, -1.0, 0.5, 0.0, -1.0],
    "kernel_type": "RBF",
    "kernel_params": [0.5, 0.0, 0.0],
}
TWO_CLASSES = {"vectors_per_class": [1, 2], "coefficients": [1.0, -0.5, -0.5], "rho": [0.1]}
TWO_CLASSES |= {"classlabels_ints": [4, 5]}
THREE_CLASSES = {"vectors_per_class": [1, 1, 1], "coefficients": [1.0, -1.0, -0.5, 0.5, 1.0, -1.0]}
THREE_CLASSES |= {"rho": [0.1, 0.0, -0.2], "classlabels_ints": [4, 5, 6]}

CONVENTIONS = {
    "tree_with_one_probability": ("TreeEnsembleClassifier", STUMP),
    "tree_with_one_margin": ("TreeEnsembleClassifier", STUMP | {"class_weights": [-2.0, 0.25]}),
    "tree_with_log_odds": (
        "TreeEnsembleClassifier",
        STUMP | {"class_weights": [-2.0, 0.25], "base_values": [0.5], "post_transform": "LOGISTIC"},
    ),
    "softmax_zero": (
        "LinearClassifier",
        LINEAR | {"intercepts": [0.0] * 3, "post_transform": "SOFTMAX_ZERO"},
    ),
    "probit": ("LinearClassifier", LINEAR | {"intercepts": [0.5, 0.1, 0.5], "post_transform": "PROBIT"}),
    "machine_with_one_margin": ("SVMClassifier", MACHINE | TWO_CLASSES),
    "two_probabilities": ("SVMClassifier", MACHINE | TWO_CLASSES | {"prob_a": [-2.0], "prob_b": [0.1]}),
    "three_probabilities": (
        "SVMClassifier",
        MACHINE | THREE_CLASSES | {"prob_a": [-2.0, -1.0, -3.0], "prob_b": [0.1, 0.0, -0.3]},
    ),
}


def classifier(op_type, attributes, x=X):
    model, feeds = one_node(op_type, [x], 2, domain="ai.onnx.ml", **attributes)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return model, feeds


@pytest.mark.parametrize("name", CONVENTIONS)
def test_conventions_agree_with_onnx_runtime(target, name):
    model, feeds = classifier(*CONVENTIONS[name])
    got, want = target.run(model, feeds), get_target("onnxruntime").run(model, feeds)
    assert_close(got["y0"], want["y0"])
    # Near 1/2 the probit's approximation cancels in float32.
    assert_close(got["y1"], want["y1"], rtol=1e-5, atol=1e-3 if name == "probit" else 1e-6)


def test_trees_compare_infinities_and_send_nan_to_the_false_branch(target):
    x = f32([[0, -np.inf], [0, 0.25], [0, np.nextafter(f32(0.25), 1)], [0, np.inf], [0, np.nan]])
    assert target.run(*classifier("TreeEnsembleClassifier", STUMP, x))["y0"].tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("threshold", [-np.inf, 0.0, 0.25, np.inf, np.nan])
def test_every_comparison_of_a_tree_at_and_around_its_threshold(target, threshold):
    values = np.array([-np.inf, -5e-324, -0.0, 5e-324, 0.25, *np.nextafter(0.25, [0, 1]), np.inf])
    tests = {"LEQ": operator.le, "LT": operator.lt, "GTE": operator.ge, "GT": operator.gt}
    for mode, test in (tests | {"EQ": operator.eq, "NEQ": operator.ne}).items():
        change = {"nodes_modes": [f"BRANCH_{mode}", "LEAF", "LEAF"], "nodes_values": [threshold, 0.0, 0.0]}
        got = target.run(*classifier("TreeEnsembleClassifier", STUMP | change, np.stack([values] * 2, 1)))
        assert (got["y0"] == 0).tolist() == test(values, threshold).tolist(), mode


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [7, 0, 0]}, "node 7, which does not exist"),
        ({"nodes_nodeids": [0, 1, 1]}, "node 1 twice"),
        ({"nodes_featureids": [2, 0, 0]}, "feature 2"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids"),
        ({"nodes_values": [0.5]}, "nodes_values must have 3 entries"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "nodes_modes"),
        ({"class_ids": [0, 2]}, "targets must be in"),
        ({"class_nodeids": [1, 9]}, "node 9, which does not exist"),
        ({"base_values": [0.0] * 3}, "base_values"),
    ],
)
def test_an_invalid_tree_is_refused(target, change, message):
    with pytest.raises(sx.ModelError, match=f"'{NODE}'.*{message}"):
        target.run(*classifier("TreeEnsembleClassifier", STUMP | change))


@pytest.mark.parametrize(
    "change",
    [
        {"vectors_per_class": [1, 1, 2]},
        {"vectors_per_class": [4, -2, 1]},
        {"vectors_per_class": [1, 2]},
        {"coefficients": [1.0]},
        {"rho": [0.0]},
        {"kernel_params": [1.0]},
        {"prob_a": [1.0] * 3},
    ],
    ids=str,
)
def test_an_invalid_machine_is_refused(target, change):
    with pytest.raises(sx.ModelError, match=f"'{NODE}'"):
        target.run(*classifier("SVMClassifier", MACHINE | THREE_CLASSES | change))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_rows_are_shared_among_threads(target, threads):
    x = np.random.default_rng(1).normal(size=(4099, 2)).astype(np.float32)
    model, feeds = classifier("TreeEnsembleClassifier", STUMP, x)
    chances = target.load(model, threads).run(feeds)["y1"]
    np.testing.assert_array_equal(chances[:, 1], np.where(x[:, 1] <= 0.25, 0.125, 0.75))


def test_nodes_may_have_any_numbers_in_any_order(target):
    renumbered = {
        "nodes_treeids": [7, -3, 7, 7],
        "nodes_nodeids": [2**62, 5, 40, -(2**62)],
        "nodes_modes": ["LEAF", "LEAF", "BRANCH_LEQ", "LEAF"],
        "nodes_featureids": [0, 0, 1, 0],
        "nodes_values": [0.0, 0.0, 0.25, 0.0],
        "nodes_truenodeids": [0, 0, 2**62, 0],
        "nodes_falsenodeids": [0, 0, -(2**62), 0],
        "class_treeids": [7, -3, 7],
        "class_nodeids": [-(2**62), 5, 2**62],
        "class_ids": [0, 0, 0],
        "class_weights": [0.5, 0.25, 0.125],
    }
    chances = target.run(*classifier("TreeEnsembleClassifier", STUMP | renumbered))["y1"]
    np.testing.assert_array_equal(chances[:, 1], np.where(X[:, 1] <= 0.25, 0.375, 0.75))


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [9, -1]}, {"classlabels_strings": ["b", "é"]}])
def test_each_row_gets_a_map_of_its_own(target, labels):
    model, feeds = one_node("ZipMap", [X], domain="ai.onnx.ml", **labels)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    (keys,) = labels.values()
    maps = target.run(model, feeds)["y0"]
    assert maps == [dict(zip(keys, row, strict=True)) for row in X.tolist()]
    assert len(set(map(id, maps))) == len(X)
