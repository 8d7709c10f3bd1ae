"""Follows links, and writes files so that each is replaced whole or not at all, and none that was read."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from sardonyx._errors import InputError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands a leading ~. Unlike Path.expanduser, it leaves a name such as ~old.onnx alone."""
    return Path(os.path.expanduser(path))


def refuse_to_replace(paths: Iterable[Path], sources: Iterable[Path]) -> None:
    """`sources` is gone through only if one of the paths is a file."""
    files = [path for path in paths if os.path.isfile(path)]
    for source in sources if files else ():
        for path in files:
            if os.path.exists(source) and source.samefile(path):
                raise InputError(f"'{path}' is an input, so it is not written over. Use another name.")


def link_chain(path: Path) -> list[Path]:
    """The path and each one that it links to in turn, with no link among their folders."""
    chain: list[Path] = []
    while (path := Path(os.path.realpath(path.parent), path.name)) not in chain:
        chain.append(path)
        if os.path.islink(path):
            path = path.parent / path.readlink()
    return chain


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` if the block succeeds. An OSError names `path`."""
    with _draft_of(Path(path)) as draft, _writing(draft) as file:
        yield file


def write_text(path: str | os.PathLike[str], text: str) -> None:
    write_files({Path(path): text.encode()})


def write_files(contents: Mapping[Path, bytes]) -> None:
    """None is replaced until all have been written."""
    with contextlib.ExitStack() as drafts:
        for path, content in contents.items():
            with _writing(drafts.enter_context(_draft_of(path))) as file:
                file.write(content)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("wb") as file:
            yield file
            file.flush()
            if path.is_file():
                os.fsync(file.fileno())  # Some file systems find only now that they are full.
    except OSError as error:
        if error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def is_stream(path: Path) -> bool:
    """Whether it is written in place, as a pipe or a device is, and cannot be replaced."""
    chain = link_chain(path)
    # /dev/stdout may lead to a regular file, but whoever opened that would not see one put in its place.
    is_descriptor = any(link.parent.name == "fd" and link.parts[1] in ("dev", "proc") for link in chain)
    return is_descriptor or (os.path.lexists(chain[-1]) and not os.path.isfile(chain[-1]))


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """Where to write: a new file beside the one that `path` leads to, or else the stream that it names."""
    if is_stream(path):
        yield path
        return
    final = link_chain(path)[-1]
    draft = final.with_name(f".sardonyx-{os.urandom(8).hex()}.part")
    try:
        earlier = final.stat() if final.exists() else None
        if earlier:
            os.close(os.open(final, os.O_WRONLY))  # A file that may not be written may not be replaced.
        draft.touch(0o600 if earlier else 0o666, exist_ok=False)
        yield draft
        if earlier:
            for owner in (-1, earlier.st_uid):  # Anyone may keep a group of theirs, and root the owner too.
                with contextlib.suppress(OSError):
                    os.chown(draft, owner, earlier.st_gid)
            draft.chmod(stat.S_IMODE(earlier.st_mode))
        draft.replace(final)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.filename in (str(draft), str(final), final):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
