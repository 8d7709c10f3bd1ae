"""Models on the Hugging Face hub: hf://organization/repository/path/to/model.onnx."""

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path

from sardonyx._errors import Error, InputError, UnsupportedError


@dataclass(frozen=True)
class HubFile:
    repository: str
    path: str
    revision: str | None

    def beside(self, name: str) -> "HubFile":
        return replace(self, path=posixpath.join(posixpath.dirname(self.path), name))

    def download(self) -> Path:
        try:
            import huggingface_hub
            from huggingface_hub import errors
        except ImportError:
            raise UnsupportedError('hf:// needs huggingface_hub: pip install "sardonyx[hub]"') from None
        address = f"hf://{self.repository}/{self.path}"
        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, self.path, revision=self.revision))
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


def parse(address: str, revision: str | None) -> HubFile:
    parts = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address)
    if not parts:
        raise InputError(f"expected hf://organization/repository/file.onnx, got {address!r}.")
    return HubFile(parts[1], parts[3], revision or parts[2])
