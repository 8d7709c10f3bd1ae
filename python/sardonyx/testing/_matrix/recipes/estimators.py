"""The linear models, support vector machines and tree ensembles of ai.onnx.ml."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ..builder import Builder
from ..dtypes import STRING, Array, convert, is_float, wide
from ..formulas.scalar import sigmoid, softmax
from .features import ml_recipe
from .text import strings

ROWS, FEATURES, CLASSES = 17, 4, 3


def _parameters(b: Builder, *shape: int) -> Array:
    """Values that a float attribute holds exactly."""
    return wide(b.rng.uniform(-1, 1, shape).astype(np.float32))


def _labels(b: Builder, integers: str) -> tuple[Array, dict[str, Any]]:
    if b.dtype_of("T2") == STRING:
        labels = strings(["sard", "onyx", "agate"])
        return labels, {"classlabels_strings": labels}
    labels = np.array([7, -2, 2**40])
    return labels, {f"classlabels_{integers}": labels}


@ml_recipe("LinearRegressor", "LinearClassifier")
def linear(b: Builder) -> None:
    x, weights, intercepts = (
        b.data(ROWS, FEATURES),
        _parameters(b, CLASSES, FEATURES),
        _parameters(b, CLASSES),
    )
    scores = wide(x) @ weights.T + intercepts
    model: dict[str, Any] = {"coefficients": weights.ravel(), "intercepts": intercepts}
    if b.op_type == "LinearRegressor":
        b.node([x], scores, targets=CLASSES, post_transform="NONE", **model)
        return
    labels, named = _labels(b, "ints")
    for transform, want in [(None, scores), ("LOGISTIC", sigmoid(scores)), ("SOFTMAX", softmax(scores))]:
        b.node(
            [x], (labels[scores.argmax(1)], want), post_transform=transform, multi_class=1, **model, **named
        )


def _kernels(x: Array, vectors: Array) -> dict[str, Array]:
    """With gamma 0.125, coef0 0.5 and degree 3."""
    products, distances = wide(x) @ vectors.T, ((wide(x)[:, None] - vectors) ** 2).sum(2)
    affine = 0.125 * products + 0.5
    return {
        "LINEAR": products,
        "POLY": affine**3,
        "RBF": np.exp(-0.125 * distances),
        "SIGMOID": np.tanh(affine),
    }


@ml_recipe("SVMRegressor")
def svm_regressor(b: Builder) -> None:
    x, vectors, weights = b.data(ROWS, FEATURES), _parameters(b, 6, FEATURES), _parameters(b, 6)
    model: dict[str, Any] = {"support_vectors": vectors.ravel(), "coefficients": weights, "n_supports": 6}
    model |= {"rho": [0.25], "kernel_params": [0.125, 0.5, 3], "post_transform": "NONE"}
    for kernel, values in _kernels(x, vectors).items():
        scores = (values @ weights + 0.25)[:, None]
        b.node([x], scores, kernel_type=kernel, **model)
    b.exact([x], np.where(scores > 0, 1, -1), kernel_type=kernel, one_class=1, **model)


@ml_recipe("SVMClassifier")
def svm_classifier(b: Builder) -> None:
    """One decision for each pair of classes, laid out as in libsvm; the class with most votes wins."""
    x, vectors = b.data(ROWS, FEATURES), _parameters(b, 6, FEATURES)
    weights, offsets, owner = _parameters(b, CLASSES - 1, 6), _parameters(b, 3), np.array([0, 0, 1, 2, 2, 2])
    labels, model = _labels(b, "ints")
    model |= {"support_vectors": vectors.ravel(), "coefficients": weights.ravel(), "rho": offsets}
    model |= {"vectors_per_class": [2, 1, 3], "kernel_params": [0.125, 0.5, 3], "post_transform": "NONE"}
    pairs = np.array(list(itertools.combinations(range(CLASSES), 2)))
    duals = np.stack([weights[j - 1] * (owner == i) + weights[i] * (owner == j) for i, j in pairs])
    for kernel, values in _kernels(x, vectors).items():
        scores = values @ duals.T + offsets
        votes = (np.where(scores > 0, pairs[:, 0], pairs[:, 1])[..., None] == np.arange(CLASSES)).sum(1)
        b.node([x], (labels[votes.argmax(1)], scores), kernel_type=kernel, **model)


# In the order of TreeEnsemble's numbers for them.
_TESTS = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}


class _Forest:
    """Two full trees with one test of each kind. Node n leads to 2n+1 if true, else to 2n+2."""

    def __init__(self, b: Builder) -> None:
        self.x = convert(b.rng.integers(-2, 3, (ROWS, FEATURES)), b.dtype)
        self.features, self.thresholds = b.rng.integers(0, FEATURES, (2, 3)), b.rng.integers(-1, 2, (2, 3))
        self.missing_is_true = np.array([[1, 0, 1], [0, 1, 1]])
        if is_float(b.dtype):
            self.x[b.rng.random(self.x.shape) < 0.15] = np.nan

    def leaves(self, members: list[int] | None = None) -> Array:
        """The leaf, from 0 to 3, that each row reaches in each tree. `members` replaces the first test."""
        values = wide(self.x)[:, self.features.ravel()].T
        tests = zip(_TESTS.values(), values, self.thresholds.flat, strict=True)
        passed = np.stack([test(value, threshold) for test, value, threshold in tests])
        if members:
            passed[0] = np.isin(values[0], members)
        passed = np.where(np.isnan(values), self.missing_is_true.reshape(6, 1), passed).reshape(2, 3, ROWS)
        return np.where(passed[:, 0], 1 - passed[:, 1], 3 - passed[:, 2])

    def attributes(self, weights: Array, prefix: str, suffix: str) -> dict[str, Any]:
        """As the two older operators spell it. `weights` is [tree, leaf, target]."""

        def per_node(branches: Any) -> Array:
            return np.pad(np.broadcast_to(branches, (2, 3)), [(0, 0), (0, 4)]).ravel()

        trees, leaves, targets = np.indices(weights.shape).reshape(3, -1)
        modes = list(_TESTS)
        return {
            "nodes_treeids": np.repeat([0, 1], 7),
            "nodes_nodeids": np.tile(np.arange(7), 2),
            "nodes_modes": modes[:3] + ["LEAF"] * 4 + modes[3:] + ["LEAF"] * 4,
            "nodes_featureids": per_node(self.features),
            "nodes_truenodeids": per_node([1, 3, 5]),
            "nodes_falsenodeids": per_node([2, 4, 6]),
            "nodes_missing_value_tracks_true": per_node(self.missing_is_true),
            f"nodes_values{suffix}": per_node(self.thresholds).astype(weights.dtype),
            f"nodes_hitrates{suffix}": np.ones(14, weights.dtype),
            f"{prefix}_treeids": trees,
            f"{prefix}_nodeids": leaves + 3,
            f"{prefix}_ids": targets,
            f"{prefix}_weights{suffix}": weights.ravel(),
        }


@ml_recipe("TreeEnsembleRegressor", "TreeEnsembleClassifier")
def tree_ensemble_with_node_ids(b: Builder) -> None:
    forest, weights, base = _Forest(b), _parameters(b, 2, 4, CLASSES), _parameters(b, CLASSES)
    reached = weights[np.arange(2)[:, None], forest.leaves()]
    as_tensors = b.has("base_values_as_tensor") and b.dtype == np.float64
    suffix = "_as_tensor" if as_tensors else ""
    if b.op_type == "TreeEnsembleRegressor":
        model: dict[str, Any] = forest.attributes(weights, "target", suffix) | {f"base_values{suffix}": base}
        model |= {"n_targets": CLASSES, "post_transform": "NONE"}
        for name, combine in [(None, "sum"), ("AVERAGE", "mean"), ("MIN", "min"), ("MAX", "max")]:
            b.node([forest.x], getattr(reached, combine)(0) + base, aggregate_function=name, **model)
        return
    labels, model = _labels(b, "int64s")
    model |= forest.attributes(weights, "class", suffix) | {f"base_values{suffix}": base}
    scores = reached.sum(0) + base
    for transform, want in [(None, scores), ("LOGISTIC", sigmoid(scores)), ("SOFTMAX", softmax(scores))]:
        b.node([forest.x], (labels[scores.argmax(1)], want), post_transform=transform, **model)


@ml_recipe("TreeEnsemble")
def tree_ensemble(b: Builder) -> None:
    forest, weights, targets = _Forest(b), b.data(8), np.array([0, 1, 1, 0, 1, 1, 0, 0])
    to_leaves = [0, 1, 1, 0, 1, 1]
    model: dict[str, Any] = {
        "n_targets": 2,
        "tree_roots": [0, 3],
        "nodes_modes": np.array([6, 1, 2, 3, 4, 5], np.uint8),
        "membership_values": convert([-2, 1, np.nan], b.dtype),
        "nodes_featureids": forest.features.ravel(),
        "nodes_splits": convert(forest.thresholds.ravel(), b.dtype),
        # Checkers disagree on whether these are float32 or of the input's type.
        "nodes_hitrates": np.ones(6, b.dtype) if b.dtype == np.float32 else None,
        "nodes_missing_value_tracks_true": forest.missing_is_true.ravel(),
        "nodes_truenodeids": [1, 0, 2, 4, 4, 6],
        "nodes_falsenodeids": [2, 1, 3, 5, 5, 7],
        "nodes_trueleafs": to_leaves,
        "nodes_falseleafs": to_leaves,
        "leaf_targetids": targets,
        "leaf_weights": weights,
    }
    leaves = forest.leaves(members=[-2, 1]) + np.array([[0], [4]])
    totals = (wide(weights)[leaves, None] * (targets[leaves, None] == np.arange(2))).sum(0)
    b.node([forest.x], totals, **model)
    b.node([forest.x], totals / 2, aggregate_function=0, **model)
    b.node([forest.x], softmax(totals), post_transform=1, **model)
