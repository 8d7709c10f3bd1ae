"""Models on the Hugging Face hub: hf://organization/repository/path/to/model.onnx."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from sardonyx._errors import Error, InputError, UnsupportedError
from sardonyx._imports import importing

_SHARED_BLOB = re.compile(r"[0-9a-f]{2}/[0-9a-f]+")


@dataclass(frozen=True)
class HubFile:
    repository: str
    path: str
    revision: str | None

    def beside(self, name: str) -> "HubFile":
        return replace(self, path=posixpath.join(posixpath.dirname(self.path), name))

    def commit_of(self, downloaded: Path) -> str:
        """The cache keeps a file as snapshots/<commit>/<path>."""
        return downloaded.parents[len(PurePosixPath(self.path).parts) - 1].name

    def download(self) -> Path:
        try:
            with importing():
                from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise UnsupportedError('hf:// needs huggingface_hub: pip install "sardonyx[hub]"') from None
        address = f"hf://{self.repository}/{self.path}"
        try:
            return Path(hf_hub_download(self.repository, self.path, revision=self.revision))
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
    parts = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address)
    if not parts:
        raise InputError(f"expected hf://organization/repository/file.onnx, got {address!r}.")
    return HubFile(parts[1], parts[3], revision or parts[2])
