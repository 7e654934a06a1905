"""Take a controller, a policy or a filter out of Python. See docs/export.md."""

from kinegrad.export.libraries import library
from kinegrad.export.onnx_files import onnx

__all__ = ["library", "onnx"]
