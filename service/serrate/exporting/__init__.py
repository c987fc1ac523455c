"""From an eager model to an archive. A model's author calls this, and only this may import TorchRec."""

from serrate.errors import SerrateError


class ExportError(SerrateError):
    """A model can't be exported, or its export would score differently. No file was written."""


class ExportWarning(UserWarning):
    """The archive was written, and whoever serves it has something to know."""
