import json

import pytest
from samples import tiny_decoders

import sardonyx as sx


@pytest.fixture
def tiny(tmp_path):
    """Makes a LanguageModel in `tmp_path`. `files` has settings to add to its JSON files, by their stems."""

    def make(kind="optimum", files=None, **options):
        tiny_decoders.write(tmp_path, kind, **options)
        for stem, settings in (files or {}).items():
            path = tmp_path / f"{stem}.json"
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
        return sx.LanguageModel(tmp_path, threads=1)

    return make


@pytest.fixture
def runs(monkeypatch):
    """For each run of any model: its input_ids, and whether it computed logits."""
    seen, run = [], sx.Model.run

    def record(self, feeds, outputs, **options):
        seen.append((feeds["input_ids"].tolist(), "logits" in outputs))
        return run(self, feeds, outputs, **options)

    monkeypatch.setattr(sx.Model, "run", record)
    return seen
