"""IOBinding: the memory that a run reads and writes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from sardonyx import _core
from sardonyx._errors import InputError
from sardonyx._foreign import as_array
from sardonyx.ort._devices import target_of
from sardonyx.ort._values import OrtValue, dtype_of


def _at_address(target: str, element_type: Any, shape: Sequence[int], address: int | None) -> OrtValue:
    return OrtValue._over(_core.tensor_at(address or 0, dtype_of(element_type), list(shape), target))


def _layout(value: OrtValue) -> tuple[int, list[int]] | None:
    return (value.element_type(), value.shape()) if value.is_tensor() else None


def _host_copy(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_host_copy, value)]
    if isinstance(value, dict):
        return {key: _host_copy(item) for key, item in value.items()}
    return value.numpy().copy() if isinstance(value, _core.Tensor) else value


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`."""

    def __init__(self, session: object) -> None:
        self._feeds: dict[str, OrtValue] = {}
        self._places: dict[str, OrtValue | str] = {}  # A value to fill, or the target for a new one.
        self._results: dict[str, OrtValue] = {}
        self._handed_out: set[str] = set()  # The results that the caller may hold.

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        """Each run reads a contiguous array as it then is."""
        self._feeds[name] = OrtValue.ortvalue_from_numpy(as_array(arr_on_cpu, f"input {name!r}"))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Each run reads the value as it then is."""
        self._feeds[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds memory on the CPU or a GPU, which the caller keeps alive."""
        self._feeds[name] = _at_address(target_of(device_type, device_id), element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output: in new memory on that device, or in the memory at `buffer_ptr`."""
        target = target_of(device_type, device_id)
        if buffer_ptr is None:
            self._places[name] = target
            self._results.pop(name, None)
            self._handed_out.discard(name)
        elif element_type is None or shape is None:
            raise InputError(f"output {name!r} is bound by address, so it needs an element_type and a shape.")
        else:
            self.bind_ortvalue_output(name, _at_address(target, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Asks for an output in this value, which must have its shape and type."""
        if not isinstance(ortvalue, OrtValue):
            raise InputError(f"expected an OrtValue for {name!r}, got {type(ortvalue).__name__}.")
        self._places[name] = self._results[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The last run's results, in the order of binding. The next run overwrites those that fit."""
        self._handed_out.update(self._results)
        return [self._results[name] for name in self._places if name in self._results]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        """The same as `run` gives them: in new arrays, lists and dicts."""
        return [_host_copy(self._results[name]._value) for name in self._places if name in self._results]

    def clear_binding_inputs(self) -> None:
        """Forgets every input."""
        self._feeds = {}

    def clear_binding_outputs(self) -> None:
        """Forgets every output."""
        self._places, self._results, self._handed_out = {}, {}, set()

    def synchronize_inputs(self) -> None:
        """Accepted: a run waits for its inputs."""

    def synchronize_outputs(self) -> None:
        """Accepted: a run has finished when it returns."""

    def _shared_buffers(self) -> set[tuple[str, str]]:
        """Each input and output that are bound to the same memory, which no other input is."""
        places = {
            name: place
            for name, place in self._places.items()
            if isinstance(place, OrtValue) and place.is_tensor()
        }
        addresses = {name: place.data_ptr() for name, place in places.items()}
        inputs = defaultdict(list)
        for name, feed in self._feeds.items():
            if places and feed.is_tensor():
                inputs[_core.address_of(feed._tensor())].append(name)
        return {
            (inputs[address][0], name)
            for name, address in addresses.items()
            if len(inputs[address]) == 1 and _layout(self._feeds[inputs[address][0]]) == _layout(places[name])
        }

    def _fill(self, results: Sequence[OrtValue]) -> None:
        for (name, place), result in zip(self._places.items(), results, strict=True):
            if isinstance(place, str):
                if not (
                    name in self._handed_out
                    and result.is_tensor()
                    and _layout(result) == _layout(self._results[name])
                ):
                    self._results[name] = result._on(place)
                    self._handed_out.discard(name)
                    continue
                place = self._results[name]
            try:
                # A scalar, such as a loss, may be bound as one element of any rank.
                place._overwrite(result._tensor(), may_reshape=math.prod(result.shape()) == 1)
            except InputError as error:
                raise InputError(f"output {name!r} does not fit the memory bound to it: {error}") from None
