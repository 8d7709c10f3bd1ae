"""Piper and Kokoro from the hub, and phonemes for them to say."""

import json
from pathlib import Path
from typing import Any

import numpy as np

PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
KOKORO = ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")

# "Hello.", "This is a test." and "The quick brown fox jumps over the lazy dog.", as espeak-ng spells them.
PHONEMES = ["həlˈoʊ.", "ðɪs ɪz ɐ tˈɛst.", "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."]  # noqa: RUF001


def _download(repository: str, file: str) -> Path:
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download(repository, file))


def piper_path() -> Path:
    """Its configuration lies beside it, where piper-tts looks."""
    _download(PIPER[0], f"{PIPER[1]}.json")
    return _download(*PIPER)


def piper_feeds(phonemes: str) -> dict[str, Any]:
    """With both kinds of noise at zero, so that a run can be repeated."""
    codes = json.loads(Path(f"{piper_path()}.json").read_bytes())["phoneme_id_map"]
    ids = [codes[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}


def kokoro_path() -> Path:
    return _download(*KOKORO)


def kokoro_style() -> Any:
    """A made-up voice. Most random ones make the model roar; this one gives the loudness of speech."""
    return (np.random.default_rng(8).standard_normal((1, 256)) * 0.1).astype(np.float32)


def kokoro_feeds(phonemes: str) -> dict[str, Any]:
    codes = json.loads(_download(KOKORO[0], "tokenizer.json").read_bytes())["model"]["vocab"]
    ids = [0, *(codes[symbol] for symbol in phonemes), 0]
    return {"input_ids": np.array([ids]), "style": kokoro_style(), "speed": np.float32([1])}
