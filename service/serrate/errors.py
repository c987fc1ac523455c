"""Everything that can go wrong, by kind."""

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
    status: ClassVar[int]
    """In HTTP. The metrics count every protocol's requests by it."""

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


class MalformedBody(RequestError):
    code, status = "malformed_body", 400


class CutShort(MalformedBody):
    """The body ends within its value."""


class ModelNotFound(RequestError):
    code, status = "model_not_found", 404


class TooLarge(RequestError):
    code, status = "too_large", 413


class UnsupportedMediaType(RequestError):
    code, status = "unsupported_media_type", 415


class UnknownFeature(RequestError):
    code, status = "unknown_feature", 422


class MissingFeature(RequestError):
    code, status = "missing_feature", 422


class IdOutOfRange(RequestError):
    code, status = "id_out_of_range", 422


class InvalidRequest(RequestError):
    code, status = "invalid_request", 422


class Overloaded(RequestError):
    code, status = "overloaded", 429


class ModelError(RequestError):
    code, status = "model_error", 500


class NotReady(RequestError):
    code, status = "not_ready", 503


class DeadlineExceeded(RequestError):
    code, status = "deadline_exceeded", 504


class Unauthorized(RequestError):
    code, status = "unauthorized", 401


class RouteNotFound(RequestError):
    code, status = "route_not_found", 404


class MethodNotAllowed(RequestError):
    code, status = "method_not_allowed", 405


class UploadTimeout(RequestError):
    code, status = "upload_timeout", 408


class CallerLeft(RequestError):
    """Nobody hears this one; it is there to be counted."""

    code, status = "caller_left", 499


class InternalError(RequestError):
    code, status = "internal_error", 500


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
