"""Everything that can go wrong, by kind. Only `serrate.http` knows which status each one gets."""

from typing import ClassVar


class SerrateError(Exception):
    """Its message says what is wrong, where, and what to do."""


class LoadError(SerrateError):
    """A model can't be served."""


class ImpureModel(LoadError):
    """A model's scores depend on more than the request. Its arguments are the cause and the advice."""

    def __str__(self) -> str:
        return "{}: {}, then export again".format(*self.args)


class ConfigError(SerrateError):
    """A setting or a config file is wrong."""


class DeviceLost(SerrateError):
    """The device faulted. Only a new process helps."""


class RequestError(SerrateError):
    """One request gets no scores. `path` points into it, where there is such a place."""

    code: ClassVar[str]

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


class MalformedBody(RequestError):
    code = "malformed_body"


class ModelNotFound(RequestError):
    code = "model_not_found"


class TooLarge(RequestError):
    code = "too_large"


class UnsupportedMediaType(RequestError):
    code = "unsupported_media_type"


class UnknownFeature(RequestError):
    code = "unknown_feature"


class MissingFeature(RequestError):
    code = "missing_feature"


class IdOutOfRange(RequestError):
    code = "id_out_of_range"


class InvalidRequest(RequestError):
    code = "invalid_request"


class Overloaded(RequestError):
    code = "overloaded"


class ModelError(RequestError):
    code = "model_error"


class NotReady(RequestError):
    code = "not_ready"


class DeadlineExceeded(RequestError):
    code = "deadline_exceeded"


def drop_traceback(error: BaseException) -> None:
    """Cut a handled error loose from its traceback and its causes.

    A frame that can reach its own error, through a variable or a future, is in a cycle. That would keep the request's
    body and rows in memory until the next full collection, and those are rare.
    """
    causes = error.__cause__, error.__context__
    error.__traceback__ = error.__cause__ = error.__context__ = None
    for cause in filter(None, causes):
        drop_traceback(cause)


def changes_its_state(weight: str) -> ImpureModel:
    return ImpureModel(
        f"it writes to {weight!r} as it runs, so one request would change the next one's score",
        "call model.eval(), or take the write out of forward",
    )
