"""scikit-learn's models, as skl2onnx writes them, beside ONNX Runtime: python benchmarks/estimators.py."""

import argparse
import functools
from pathlib import Path

import numpy as np
from samples import variants

from sardonyx import _bench

FEATURES = 30
MODELS = ["boosted-trees", "random-forest", "logistic-regression"]


def fit(name: str, path: Path) -> None:
    """The two classifiers end in ZipMap."""
    from skl2onnx import to_onnx
    from sklearn import datasets, ensemble, linear_model

    x, y = datasets.make_classification(3000, FEATURES, n_informative=15, n_classes=4, random_state=0)
    estimator = {
        "boosted-trees": ensemble.GradientBoostingRegressor(
            n_estimators=300, max_depth=6, max_features=3, random_state=0
        ),
        "random-forest": ensemble.RandomForestClassifier(100, random_state=0),
        "logistic-regression": linear_model.LogisticRegression(),
    }[name]
    path.write_bytes(to_onnx(estimator.fit(x, y), x[:1].astype(np.float32)).SerializeToString())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each engine on each case")
    arguments = parser.parse_args()
    engines = [_bench.Engine("cpu"), _bench.Engine("onnxruntime")]
    print(f"{'model':22}{'rows':>6}{'sardonyx ms':>13}{'speed':>8}{'first result ms':>17}{'onnxruntime':>13}")
    for name in MODELS:
        path = variants.cached(name, functools.partial(fit, name))
        for rows in (1, 100, 5000):
            feeds = {"X": np.random.default_rng(0).standard_normal((rows, FEATURES), np.float32)}
            ours, peer = _bench.compare(str(path), feeds, engines, arguments.threads, arguments.seconds)
            print(
                f"{name:22}{rows:6}{ours.median_ms:13.3g}{peer.median_ms / ours.median_ms:7.2f}x"
                f"{ours.first_result_ms:17.0f}{peer.first_result_ms:13.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
