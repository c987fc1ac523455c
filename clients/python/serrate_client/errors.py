"""Why a call got no scores: a class for each of the server's codes, and two for when the server was not heard."""


class SerrateError(Exception):
    """Raised as it is for a code that is newer than this client. An attribute is None where it does not apply."""

    code: str | None = None

    def __init__(
        self,
        message: str,
        *,
        path: str | None = None,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.path = path  # the fault's place in the request
        self.status = status
        self.retry_after = retry_after  # seconds
        self.request_id: str | None = None

    def __str__(self) -> str:
        return super().__str__() + (f" (at {self.path})" if self.path else "")


class ConnectionFailed(SerrateError):
    """The server could not be reached, or the connection was lost."""


class UnexpectedResponse(SerrateError):
    """What answered was not serrate: a proxy, say."""


class MalformedBody(SerrateError):
    """The body arrived broken."""

    code = "malformed_body"


class Unauthorized(SerrateError):
    """The API key is missing or wrong."""

    code = "unauthorized"


class ModelNotFound(SerrateError):
    """No model or version has that name."""

    code = "model_not_found"


class RouteNotFound(SerrateError):
    """The URL's path leads nowhere."""

    code = "route_not_found"


class MethodNotAllowed(SerrateError):
    """The route takes another method."""

    code = "method_not_allowed"


class UploadTimeout(SerrateError):
    """The body stalled on its way."""

    code = "upload_timeout"


class TooLarge(SerrateError):
    """The request is past one of the server's limits."""

    code = "too_large"


class UnsupportedMediaType(SerrateError):
    """The server does not know the body's type or encoding."""

    code = "unsupported_media_type"


class UnknownFeature(SerrateError):
    """The model has no such feature."""

    code = "unknown_feature"


class MissingFeature(SerrateError):
    """A dense feature is left out, and has no default."""

    code = "missing_feature"


class IdOutOfRange(SerrateError):
    """An id is not in its table, or a word is not in its vocabulary."""

    code = "id_out_of_range"


class InvalidRequest(SerrateError):
    """Any other wrong type, shape or length. It has no status if the client found it before sending."""

    code = "invalid_request"


class Overloaded(SerrateError):
    """The model is past its capacity."""

    code = "overloaded"


class ModelError(SerrateError):
    """The model failed on this request."""

    code = "model_error"


class InternalError(SerrateError):
    """A fault in the server itself."""

    code = "internal_error"


class NotReady(SerrateError):
    """The model has not loaded yet, or is being restarted."""

    code = "not_ready"


class DeadlineExceeded(SerrateError):
    """The timeout ran out, whether the server or the client noticed first."""

    code = "deadline_exceeded"


BY_CODE = {kind.code: kind for kind in SerrateError.__subclasses__() if kind.code}
# These statuses mean the same whoever sends them.
BY_STATUS = {401: Unauthorized, 413: TooLarge, 429: Overloaded, 503: NotReady, 504: DeadlineExceeded}
