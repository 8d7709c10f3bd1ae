"""The result of `convert`, and the files that it is saved as."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx

from sardonyx._convert import graphs, summary
from sardonyx._convert.network import Store, is_outside
from sardonyx._files import refuse_to_replace, replacing, user_path, write_text
from sardonyx.testing._pages import fragment, page

# Protobuf stops at 2 GiB, and a size is known only to within some bytes for each tensor.
LARGEST_SINGLE_FILE = 2**31 - 2**24
_ALIGNMENT = 4096  # For engines that map external data.


@dataclass(frozen=True, repr=False, eq=False)
class Conversion(summary.Summary):
    """The result of `convert`. Print it, show it in a notebook, or save the model and a page about it.

    `error` is what the tolerance bounds, on data that was set aside; None without data. `output_errors` has
    each output's relative L2 error. `sizes`, in bytes, and `seconds` for one run are the source's and then
    the result's. `nodes` has each node's form and sensitivity.
    """

    __module__ = "sardonyx"

    _skeleton: onnx.ModelProto
    _store: Store
    _source_files: Sequence[Path]

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """The converted model with all of its weights. It is a copy: `save` does not see changes to it."""
        return self._whole()

    def _whole(self) -> onnx.ModelProto:
        model = graphs.copy_of(self._skeleton)
        for tensor in filter(is_outside, graphs.tensors_in(model.graph)):
            self._store.inline(tensor)
        return model

    def save(self, path: str | os.PathLike[str], external_data: bool = False) -> None:
        """Write the model. Its weights go to `path` + ".data" if that is asked for, or if they pass 2 GB."""
        path = user_path(path)
        data = path.with_name(f"{path.name}.data")
        is_split = external_data or self.sizes[1] > LARGEST_SINGLE_FILE
        for each in [path, data] if is_split else [path]:
            self._prepare(each)
        text_form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
        with contextlib.ExitStack() as files:
            file = files.enter_context(replacing(path))
            model = (
                self._split(files.enter_context(replacing(data)), data.name) if is_split else self._whole()
            )
            file.write(onnx.serialization.registry.get(text_form or "protobuf").serialize_proto(model))
            file.flush()  # A full disk must show before the data is replaced.

    def _split(self, file: BinaryIO, location: str) -> onnx.ModelProto:
        model = graphs.copy_of(self._skeleton)
        for tensor in filter(is_outside, graphs.tensors_in(model.graph)):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            length = file.write(self._store.constant(tensor).tensor().tobytes())
            tensor.ClearField("external_data")
            for key, value in {"location": location, "offset": offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
        return model

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the summary and the plot of sensitivities as one page that needs nothing else."""
        self._prepare(path := user_path(path))
        write_text(path, page(summary.title(self), summary.markup(self)))

    def _prepare(self, path: Path) -> None:
        refuse_to_replace([path], self._source_files)
        path.parent.mkdir(parents=True, exist_ok=True)

    def __repr__(self) -> str:
        return summary.text(self)

    def _repr_html_(self) -> str:
        return fragment(summary.markup(self))
