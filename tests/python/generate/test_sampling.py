"""The options, their defaults, and the distribution that is drawn from."""

import numpy as np
import pytest
from samples.tiny_decoders import VOCABULARY, WIDTH

import sardonyx as sx

CHANCES = {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1}


@pytest.fixture
def dice(tiny):
    """A model whose logits are always those of CHANCES, plus `shift`."""

    def make(shift=0, **options):
        follows = np.full((VOCABULARY, VOCABULARY), -np.inf, np.float32)
        for letter, chance in CHANCES.items():
            follows[:, ord(letter) - 31] = np.log(chance) + shift
        return tiny(follows=follows, head=np.zeros((WIDTH, VOCABULARY), np.float32), **options)

    return make


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [4, 3, 2, 1]),
        ({"temperature": 0.5}, [16, 9, 4, 1]),
        ({"temperature": 1e-300}, [1, 0, 0, 0]),
        ({"top_k": 3}, [4, 3, 2, 0]),
        ({"top_k": 1000}, [4, 3, 2, 1]),
        ({"top_p": 0.69}, [4, 3, 0, 0]),
        ({"top_p": 0.71}, [4, 3, 2, 0]),
        ({"top_p": 0.75, "top_k": 3}, [4, 3, 0, 0]),
        ({"top_p": 0.75, "temperature": 0.5}, [16, 9, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
    ],
)
def test_the_distribution(dice, options, weights):
    text = dice().generate("x", max_tokens=600, seed=0, **options)
    counts, want = (
        np.array([text.count(letter) for letter in CHANCES]),
        600 * np.divide(weights, sum(weights)),
    )
    assert np.all(abs(counts - want) <= 3 * np.sqrt(want))


@pytest.mark.parametrize("shift", [0, 4])
def test_the_penalty_counts_the_prompt_and_lowers_logits_of_either_sign(dice, shift):
    assert dice(shift).generate("b", max_tokens=4, repetition_penalty=10) == "acda"


def test_a_seed(dice):
    first, again, other, *unseeded = (
        dice().generate("x", max_tokens=40, temperature=1, seed=seed) for seed in (1, 1, 2, None, None)
    )
    assert first == again
    assert len({first, other, *unseeded}) == 4


@pytest.mark.parametrize(
    ("kind", "files", "options", "letters"),
    [
        ("optimum", {}, {"seed": 1}, "a"),
        ("optimum", {"generation_config": {"temperature": 2}}, {}, "a"),
        ("optimum", {"generation_config": {"do_sample": True, "top_k": 2}}, {}, "ab"),
        ("optimum", {"generation_config": {"do_sample": True, "top_k": 2}}, {"top_k": 0}, "abcd"),
        ("optimum", {"generation_config": {"do_sample": True}}, {"temperature": 0}, "a"),
        ("optimum", {"generation_config": {"repetition_penalty": 10}}, {}, "abcd"),
        ("genai", {"genai_config": {"search": {"do_sample": True, "top_p": 0.8}}}, {"top_p": None}, "abc"),
    ],
)
def test_the_models_own_defaults(dice, kind, files, options, letters):
    text = dice(kind=kind, files=files).generate("x", max_tokens=100, **{"seed": 0} | options)
    assert set(text) == set(letters)


def test_end_tokens_and_the_length_come_from_the_generation_config(dice):
    llm = dice(files={"generation_config": {"eos_token_id": [7, ord("c") - 31], "max_new_tokens": 5}})
    assert llm.generate("x") == "aaaaa"
    assert llm.generate("x", repetition_penalty=10) == "ab"


@pytest.mark.parametrize(
    ("files", "options", "length"),
    [
        ({"generation_config": {"max_length": 8}}, {}, 5),
        ({"genai_config": {"search": {"max_length": 8}}}, {}, 5),
        ({"generation_config": {"max_length": 8}}, {"max_tokens": 9}, 9),
        ({"generation_config": {"max_length": 8, "max_new_tokens": 7}}, {}, 7),
        ({"genai_config": {"search": {"max_length": 0}}}, {}, 27),
        ({"generation_config": {"max_length": -1, "max_new_tokens": 7}}, {}, 7),
        ({"generation_config": {"max_length": 3}}, {}, 27),
        ({"config": {"max_length": 20, "max_position_embeddings": 30}}, {}, 27),
    ],
)
def test_max_length_counts_the_prompt(dice, files, options, length):
    llm = dice(files={"config": {"max_position_embeddings": 30}} | files)
    assert len(llm.generate("xyz", **options)) == length


def test_a_max_length_that_repeats_the_context_length_does_not_hold_a_longer_one(dice):
    llm = dice(files={"config": {"max_position_embeddings": 8}, "generation_config": {"max_length": 8}})
    llm.context_length = 12
    assert len(llm.generate("xyz")) == 9


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "0"},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"repetition_penalty": 0},
        {"max_tokens": -1},
        {"seed": -1},
        {"stop": ""},
        {"stop": [3]},
        {"max_new_tokens": 3},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_before_the_first_piece(tiny, options):
    with pytest.raises(sx.InputError, match=next(iter(options))):
        tiny().stream("x", **options)


def test_logits_that_are_not_numbers(dice):
    with pytest.raises(sx.ModelError, match="the logits hold nan"):
        dice(np.nan).generate("x")


def test_top_k_may_be_an_unsigned_numpy_integer(tiny):
    llm, options = tiny(), {"max_tokens": 30, "temperature": 50, "seed": 1}
    assert llm.generate("a", top_k=np.uint8(5), **options) == llm.generate("a", top_k=5, **options)
