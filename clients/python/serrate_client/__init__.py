"""A client for serrate, the inference server for sparse PyTorch models. Only the names listed here are public."""

from serrate_client.answers import Prediction
from serrate_client.clients import AsyncClient, Client
from serrate_client.errors import (
    ConnectionFailed,
    DeadlineExceeded,
    IdOutOfRange,
    InternalError,
    InvalidRequest,
    MalformedBody,
    MethodNotAllowed,
    MissingFeature,
    ModelError,
    ModelNotFound,
    NotReady,
    Overloaded,
    RouteNotFound,
    SerrateError,
    TooLarge,
    Unauthorized,
    UnexpectedResponse,
    UnknownFeature,
    UnsupportedMediaType,
    UploadTimeout,
)

__all__ = [
    "AsyncClient",
    "Client",
    "ConnectionFailed",
    "DeadlineExceeded",
    "IdOutOfRange",
    "InternalError",
    "InvalidRequest",
    "MalformedBody",
    "MethodNotAllowed",
    "MissingFeature",
    "ModelError",
    "ModelNotFound",
    "NotReady",
    "Overloaded",
    "Prediction",
    "RouteNotFound",
    "SerrateError",
    "TooLarge",
    "Unauthorized",
    "UnexpectedResponse",
    "UnknownFeature",
    "UnsupportedMediaType",
    "UploadTimeout",
]
__version__ = "0.1.0"
