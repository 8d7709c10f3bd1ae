"""Pipelines exported by skl2onnx give scikit-learn's predictions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = [pytest.mark.heavy, pytest.mark.targets("cpu", "cuda*")]


def make(name):
    from sklearn import ensemble, impute, linear_model, pipeline, preprocessing, svm

    return {
        "logistic": pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
        "forest": ensemble.RandomForestClassifier(15, random_state=0),
        "boosting": ensemble.GradientBoostingClassifier(n_estimators=15, random_state=0),
        "machine": svm.SVC(probability=True, random_state=0),
        "ridge": pipeline.make_pipeline(
            impute.SimpleImputer(), preprocessing.Normalizer(), linear_model.Ridge()
        ),
        "forest_regression": ensemble.RandomForestRegressor(15, random_state=0),
        "boosted_regression": ensemble.GradientBoostingRegressor(n_estimators=15, random_state=0),
        "machine_regression": svm.SVR(kernel="poly"),
    }[name]


def table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 6)).astype(np.float32)
    return x[:300], x[300:], x[:300, 0] * x[:300, 1] + x[:300, 2] + rng.normal(0, 0.3, 300)


def export(estimator, example):
    from skl2onnx import to_onnx

    return to_onnx(estimator, example[:1], target_opset={"": 18, "ai.onnx.ml": 3})


def assert_same_classes(target, estimator, model, x):
    labels, chances = target.run(model, {"X": x}).values()
    assert_array_equal(labels, estimator.predict(x))
    table = [[row[label] for label in estimator.classes_] for row in chances]
    assert_allclose(table, estimator.predict_proba(x), atol=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("labels", [[3, 8], ["low", "middle", "high", "top"]], ids=["binary", "named"])
@pytest.mark.parametrize("name", ["logistic", "forest", "boosting", "machine"])
def test_classifiers(target, name, labels):
    known, unseen, y = table()
    estimator = make(name).fit(known, np.array(labels)[np.digitize(y, [0, 1, 2][: len(labels) - 1])])
    assert_same_classes(target, estimator, export(estimator, known), unseen)


@pytest.mark.parametrize("name", ["ridge", "forest_regression", "boosted_regression", "machine_regression"])
def test_regressors(target, name):
    known, unseen, y = table()
    estimator = make(name).fit(known, y)
    (got,) = target.run(export(estimator, known), {"X": unseen}).values()
    assert_allclose(got[:, 0], estimator.predict(unseen), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"ngram_range": (1, 2), "sublinear_tf": False, "norm": "l1"}], ids=str
)
def test_tf_idf(target, options):
    from sklearn import linear_model, pipeline
    from sklearn.feature_extraction.text import TfidfVectorizer

    rng = np.random.default_rng(0)
    words = ["Sard", "onyx", "AGATE", "quartz,", "band", "red", "white.", "stone", "cameo", "layer"]
    texts = np.array([" ".join(rng.choice(words, rng.integers(1, 12))) for _ in range(120)], object)
    estimator = pipeline.make_pipeline(TfidfVectorizer(**options), linear_model.LogisticRegression())
    estimator.fit(texts[:80], [text.count("red") % 3 for text in texts[:80]])
    unseen = np.array([*texts[80:], "nothing known", ""], object)
    assert_same_classes(target, estimator, export(estimator, texts), unseen)
