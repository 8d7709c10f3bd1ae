"""Models on the Hugging Face hub: hf://[kind/]organization/repository[@revision]/path/to/model.onnx."""

import contextlib
import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from sardonyx._errors import Error, InputError, UnsupportedError
from sardonyx._imports import importing

_SHARED_BLOB = re.compile(r"[0-9a-f]{2}/[0-9a-f]+")
# huggingface_hub has a parser only in versions that older releases of transformers rule out.
_ADDRESS = re.compile(
    r"hf://(?:(?P<kind>model|dataset|space|kernel|bucket)s/)?+(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>(?>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+)))?/(?P<path>.+)"
)


@dataclass(frozen=True)
class HubFile:
    repository: str
    path: str
    revision: str | None
    kind: str = "model"
    folder: Path | None = None  # Where a bucket's files go: they have no versions, so no cache keeps them.

    def beside(self, name: str) -> "HubFile":
        return replace(self, path=posixpath.join(posixpath.dirname(self.path), name))

    @contextlib.contextmanager
    def fetched(self) -> Iterator[tuple[Path, "HubFile"]]:
        """The file on disk, and itself at the commit that it came from, since a branch may move."""
        if self.kind == "bucket":
            with tempfile.TemporaryDirectory() as folder:
                placed = replace(self, folder=Path(folder))
                yield placed.download(), placed
            return
        path = self.download()
        yield path, replace(self, revision=self.commit_of(path))

    def commit_of(self, downloaded: Path) -> str:
        """The cache keeps a file as snapshots/<commit>/<path>."""
        return downloaded.parents[len(PurePosixPath(self.path).parts) - 1].name

    def download(self) -> Path:
        try:
            with importing():
                import huggingface_hub as hub
                from huggingface_hub import errors
        except ImportError:
            raise UnsupportedError('hf:// needs huggingface_hub: pip install "sardonyx[hub]"') from None
        address = f"hf://{'' if self.kind == 'model' else f'{self.kind}s/'}{self.repository}/{self.path}"
        if self.kind == "bucket" and self.folder is None:
            raise InputError(f"{address} is in a bucket, which no cache keeps. Download it first.")
        try:
            if self.folder is None:
                kind: dict[str, Any] = {} if self.kind == "model" else {"repo_type": self.kind}
                return Path(hub.hf_hub_download(self.repository, self.path, revision=self.revision, **kind))
            path = self.folder / self.path
            path.parent.mkdir(parents=True, exist_ok=True)
            hub.download_bucket_files(self.repository, [(self.path, path)], raise_on_missing_files=True)
            return path
        except errors.HFValidationError as error:
            raise InputError(f"{address}: {error}") from None
        except errors.LocalEntryNotFoundError as error:
            raise FileNotFoundError(
                f"{address} is not in the cache, and cannot be downloaded: {error}"
            ) from None
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise FileNotFoundError(f"{address} does not exist, or needs a login") from None
        except errors.HfHubHTTPError as error:
            raise Error(f"cannot download {address}: {error}") from None


def is_blob_of(folder: Path, chain: Sequence[Path]) -> bool:
    """Whether a chain of links ends in a blob of the cached repository that has `folder` in a snapshot.

    A blob lies in <repository>/blobs, or links from there into the store that all repositories share.
    """
    target = chain[-1].resolve()
    for repository in (parent.parent for parent in folder.parents if parent.name == "snapshots"):
        blobs, store = repository / "blobs", repository.parent / "blobs"
        is_shared = target.parent.parent == store and _SHARED_BLOB.fullmatch("/".join(target.parts[-2:]))
        if target.is_relative_to(blobs) or (is_shared and any(link.parent == blobs for link in chain)):
            return True
    return False


def parse(address: str, revision: str | None) -> HubFile:
    parts = _ADDRESS.fullmatch(address)
    if not parts or {"", ".."} & set(parts["path"].split("/")):
        raise InputError(f"expected hf://organization/repository/file.onnx, got {address!r}.")
    revision = revision or (parts["revision"] and unquote(parts["revision"]))
    if revision and parts["kind"] == "bucket":
        raise InputError(f"a bucket has no revisions, got {revision!r} for {address!r}.")
    return HubFile(parts["repository"], parts["path"], revision, parts["kind"] or "model")
