"""ONNX Runtime's names for devices and kinds of memory. Only the device matters here."""

import enum
from dataclasses import dataclass

from sardonyx._errors import UnsupportedError

OrtAllocatorType = enum.IntEnum(
    "OrtAllocatorType", {"INVALID": -1, "ORT_DEVICE_ALLOCATOR": 0, "ORT_ARENA_ALLOCATOR": 1}
)
OrtMemType = enum.IntEnum("OrtMemType", {"CPU_INPUT": -2, "CPU_OUTPUT": -1, "CPU": -1, "DEFAULT": 0})
OrtDeviceMemoryType = enum.IntEnum("OrtDeviceMemoryType", {"DEFAULT": 0, "HOST_ACCESSIBLE": 5})
OrtDeviceVendorId = enum.IntEnum("OrtDeviceVendorId", {"NONE": 0, "NVIDIA": 0x10DE})


def target_of(device_type: str, device_id: int) -> str:
    device_type = device_type.lower()
    return "cpu" if device_type == "cpu" else f"{'cuda' if device_type == 'gpu' else device_type}:{device_id}"


@dataclass(frozen=True)
class OrtDevice:
    """The CPU or a GPU."""

    _is_gpu: bool
    _index: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        """From "cpu" or "cuda"."""
        kind = target_of(ort_device_name, device_id).partition(":")[0]
        if kind not in ("cpu", "cuda"):
            raise UnsupportedError(f"the device must be 'cpu' or 'cuda', got {ort_device_name!r}.")
        return OrtDevice(kind == "cuda", device_id)

    def device_id(self) -> int:
        """Its number among the devices of its kind."""
        return self._index

    def device_type(self) -> int:
        """0 for the CPU, 1 for a GPU."""
        return int(self._is_gpu)

    def device_vendor_id(self) -> int:
        """An OrtDeviceVendorId."""
        return OrtDeviceVendorId.NVIDIA if self._is_gpu else OrtDeviceVendorId.NONE

    def device_mem_type(self) -> int:
        """An OrtDeviceMemoryType."""
        return OrtDeviceMemoryType.DEFAULT


@dataclass(frozen=True)
class OrtMemoryInfo:
    """Memory on the device that `name` gives: "Cpu" or "Cuda"."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type = OrtDeviceMemoryType.DEFAULT

    @property
    def device_vendor_id(self) -> int:
        """An OrtDeviceVendorId."""
        return OrtDeviceVendorId.NVIDIA if self.name.startswith("Cuda") else OrtDeviceVendorId.NONE


class OrtArenaCfg:
    """Accepted: a plan lays out its own memory."""

    def __init__(self, *settings: object) -> None:
        pass
