"""Finds the decoder in a published folder, on disk or on the hub, and reads its configuration files."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from sardonyx._errors import InputError, ModelError, UnsupportedError
from sardonyx._files import user_path
from sardonyx._imports import importing
from sardonyx._read.hub import HubFile

# In order of preference. An older export's model.onnx may have no cache.
_USUAL_FILES = ("decoder_model_merged.onnx", "decoder_with_past_model.onnx", "model.onnx")
# The genai builder's files lie this deep, as in cpu_and_mobile/cpu-int4/model.onnx.
_DEPTH = 3
HOW_TO_EXPORT = "optimum-cli export onnx --model NAME --task text-generation-with-past FOLDER"


class Folder:
    """`decoder` is the chosen ONNX file. In an older export, `starter` is another for the first step."""

    def __init__(self, source: str | os.PathLike[str], file: str | None, revision: str | None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"expected a folder or hf://organization/repository, got {source!r:.80}.")
        self.source, self._repository, self._revision = os.fspath(source), "", revision
        if self.source.startswith("hf://"):
            parts = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?", self.source)
            if not parts:
                raise InputError(f"expected hf://organization/repository, got {source!r}.")
            self._repository, self._revision = parts[1], revision or parts[2]
            self._names, inner = _hub_listing(self._repository, self._revision), parts[3] or ""
        elif revision is not None:
            raise InputError("revision applies to an hf:// source only.")
        else:
            path = self._root = user_path(source).absolute()
            if not path.exists():
                raise FileNotFoundError(f"'{source}' does not exist. A model on the hub starts with hf://")
            if path.is_file():
                self._root = path.parent
            if self._root.name == "onnx" and not (self._root / "tokenizer.json").exists():
                self._root = self._root.parent
            self._names, inner = _listing(self._root), path.relative_to(self._root).as_posix()

        chosen = self._choose(PurePosixPath(inner), file)
        stem = re.sub(r"^decoder_(with_past_)?model", "decoder_{}model", chosen.name)
        pair = [chosen.with_name(stem.replace("{}", infix)) for infix in ("", "with_past_")]
        is_pair = pair[0] != pair[1] and all(str(part) in self._names for part in pair)
        self.starter = pair[0] if is_pair else None
        self.decoder = pair[1] if is_pair else chosen

    def _choose(self, inner: PurePosixPath, file: str | None) -> PurePosixPath:
        models = [PurePosixPath(name) for name in sorted(self._names) if name.lower().endswith(".onnx")]
        # macOS writes a "._" file beside each one that it copies to another kind of disk.
        models = [model for model in models if model.is_relative_to(inner) and model.name[:2] != "._"]
        if not models:
            raise ModelError(f"'{self.source}' holds no .onnx file. Export one with: {HOW_TO_EXPORT}")
        if file is None and len(models) == 1:
            return models[0]
        if file is None:
            named = self._json(self._fetch(inner / "genai_config.json"))
            wanted = [str(section_of(section_of(named, "model"), "decoder").get("filename")), *_USUAL_FILES]
        else:
            wanted = [file]
        for name in wanted:
            for path in (inner / name, inner / "onnx" / name):
                if path in models:
                    return path
        names = ", ".join(str(model.relative_to(inner)) for model in models[:20])
        problem = "has several models" if file is None else f"has no model {file!r}"
        raise InputError(f"'{self.source}' {problem}. Choose with file=, or --file, among: {names}.")

    def address(self, model: PurePosixPath) -> str:
        """What `load` takes. It fetches the external data."""
        if self._repository:
            return f"hf://{self._repository}@{self._revision}/{model}"
        return str(self._root / model)

    def text(self, name: str) -> str | None:
        """Of the file of this name that is nearest to the decoder."""
        path = self._nearest(name)
        return None if path is None else _read(path)

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file without its nulls, and empty if there is none."""
        return self._json(self._nearest(name))

    def _nearest(self, name: str) -> Path | None:
        return next(filter(None, (self._fetch(parent / name) for parent in self.decoder.parents)), None)

    def _fetch(self, name: PurePosixPath) -> Path | None:
        if str(name) not in self._names:
            return None
        if not self._repository:
            return self._root / name
        remote = HubFile(self._repository, str(name), self._revision)
        path = remote.download()
        self._revision = remote.commit_of(path)  # A branch may move between two files.
        return path

    @staticmethod
    def _json(path: Path | None) -> dict[str, Any]:
        try:
            found = json.loads(_read(path), object_pairs_hook=_without_nulls) if path else {}
        except (ValueError, RecursionError) as error:
            raise ModelError(f"'{path}' is not valid JSON: {error}") from None
        if not isinstance(found, dict):
            raise ModelError(f"'{path}' must hold a JSON object, got {found!r:.40}.")
        return found


def section_of(settings: dict[str, Any], name: str) -> dict[str, Any]:
    section = settings.get(name, {})
    if not isinstance(section, dict):
        raise ModelError(f"the configuration's {name!r} must be an object, got {section!r:.40}.")
    return section


def _without_nulls(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in pairs if value is not None}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"'{path}' must be in UTF-8: {error}") from None


def _listing(root: Path) -> set[str]:
    paths = (path for depth in range(_DEPTH) for path in root.glob("*/" * depth + "*.*"))
    return {path.relative_to(root).as_posix() for path in paths if os.path.isfile(path)}


def _hub_listing(repository: str, revision: str | None) -> set[str]:
    try:
        with importing():
            from huggingface_hub import list_repo_files, snapshot_download
    except ImportError:
        raise UnsupportedError('hf:// needs huggingface_hub: pip install "sardonyx[generate]"') from None
    try:
        return set(list_repo_files(repository, revision=revision))
    except Exception as error:  # Which ones depends on the HTTP library of the hub's version.
        try:
            cached = snapshot_download(
                repository, revision=revision, allow_patterns=[], local_files_only=True
            )
        except (OSError, ValueError):
            raise FileNotFoundError(
                f"hf://{repository} is not in the cache, and cannot be downloaded: {error}"
            ) from None
        return _listing(Path(cached))
