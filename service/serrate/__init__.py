"""An inference server for exported sparse PyTorch models."""

__version__ = "0.1.0"
