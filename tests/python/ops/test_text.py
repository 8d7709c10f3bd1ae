"""Strings, and the casts between them and numbers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto
from support.one_node import NODE, one_node, run_node

import sardonyx as sx
from sardonyx.testing import get_target
from sardonyx.testing._matrix.dtypes import code

pytestmark = pytest.mark.targets("cpu", "cuda*")


def strings(*texts):
    return np.array(texts, object)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64, np.uint64, np.int8])
def test_numbers_survive_being_text(target, dtype):
    x = np.frombuffer(np.random.default_rng(0).bytes(1600), dtype)
    text = run_node(target, "Cast", [x], to=TensorProto.STRING)
    assert not any("e" in each for each in text)
    assert_array_equal(text.astype(str).astype(dtype), x)
    assert_array_equal(run_node(target, "Cast", [text], to=code(x.dtype)), x, strict=True)


def test_the_spellings_of_a_number(target):
    texts = strings("+INF", "-inf", "nAn", "1E8", " 2.5\n", "+.5", "1e999", "-1e-999")
    assert_array_equal(run_node(target, "Cast", [texts], to=TensorProto.FLOAT), [float(t) for t in texts])
    assert run_node(target, "Cast", [strings("100.5", "-1e3")], to=TensorProto.INT32).tolist() == [100, -1000]


@pytest.mark.parametrize("text", ["", "twelve", "1,5", "1 2", "+-1", "0x10"])
def test_text_that_is_no_number_is_refused(target, text):
    with pytest.raises(sx.InputError, match=f"'{NODE}'.*text of a number"):
        run_node(target, "Cast", [strings(text)], to=TensorProto.FLOAT)


def test_case_changes_beyond_ascii(target):
    x = strings("École", "ПРИВЕТ", "石 A", "Ärger", "")
    got = run_node(target, "StringNormalizer", [x], case_change_action="UPPER", stopwords=["привет"])
    assert got.tolist() == ["ÉCOLE", "石 A", "ÄRGER", ""]


@pytest.mark.parametrize("limit", [-1, 0, 1, 2])
@pytest.mark.parametrize("delimiter", ["", " ", "--"])
def test_splitting_follows_python(target, delimiter, limit):
    x = strings("", " ", "a--b---c--", " one\ttwo  three ", "--")
    parts, counts = run_node(target, "StringSplit", [x], 2, delimiter=delimiter, maxsplit=limit)
    for text, row, count in zip(x, parts.tolist(), counts, strict=True):
        assert row[:count] == text.split(delimiter or None, limit)
        assert not any(row[count:])


def test_a_bad_pattern_is_refused_on_loading(target):
    with pytest.raises(sx.ModelError, match=f"'{NODE}'.*pattern"):
        target.load(one_node("RegexFullMatch", [strings("a")], pattern="(a")[0])


def test_a_python_operator_needs_its_input(target):
    with pytest.raises(sx.ModelError, match=f"'{NODE}'.*input 'X' is missing"):
        target.load(one_node("RegexFullMatch", [None], pattern="a")[0])


def test_an_image_that_cannot_be_decoded_is_empty(target):
    assert run_node(target, "ImageDecoder", [np.arange(40, dtype=np.uint8)]).shape == (0, 0, 3)


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": r"[a-zé]+", "mincharnum": 2},
        {"tokenexp": r"a|ab|abc", "mincharnum": 1},
        {"separators": [" ", ",+"], "mincharnum": 1},
        {"separators": [""], "mincharnum": 1},
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2},
        {"tokenexp": r"\w+", "mincharnum": 1},
        {"tokenexp": "[^a-c]+", "mincharnum": 1},
        {"tokenexp": "[[:alpha:]]+", "mincharnum": 1},
        {"tokenexp": "[a-b]+|[a-z]+", "mincharnum": 1},
        {"tokenexp": ".", "mincharnum": 1},
        {"tokenexp": ".+", "mincharnum": 1},
    ],
    ids=[
        "words",
        "longest_match",
        "separators",
        "characters",
        "ASCII",
        "class",
        "negated",
        "POSIX",
        "either",
        "any",
        "lines",
    ],
)
def test_tokenizer_agrees_with_onnx_runtime(target, rule, mark):
    x = strings("abc, a café_9 Z", "", "é,,xy\n\rz🙂", "!").reshape(2, 2)
    model, feeds = one_node("Tokenizer", [x], domain="com.microsoft", mark=mark, pad_value="#", **rule)
    model.opset_import.add(domain="com.microsoft", version=1)
    assert (
        target.run(model, feeds)["y0"].tolist() == get_target("onnxruntime").run(model, feeds)["y0"].tolist()
    )


@pytest.mark.parametrize("rule", [{"tokenexp": "."}, {"separators": [""]}], ids=["any", "no_separator"])
def test_tokenizer_refuses_a_least_length_that_no_character_has(target, rule):
    model, feeds = one_node("Tokenizer", [strings("abc")], domain="com.microsoft", mincharnum=2, **rule)
    model.opset_import.add(domain="com.microsoft", version=1)
    with pytest.raises(sx.ModelError, match=r"mincharnum must be 1 .* got 2"):
        target.run(model, feeds)
