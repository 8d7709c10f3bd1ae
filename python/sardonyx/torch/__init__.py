"""PyTorch's tensors and exported models. PyTorch itself is imported only by what needs it."""

from sardonyx.torch._export import check_export
from sardonyx.torch._exporters import ExportError
from sardonyx.torch._tensor import TorchTensor

__all__ = ["ExportError", "TorchTensor", "check_export"]
