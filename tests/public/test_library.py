"""The names that `import serrate` gives. A release may add to them."""

import inspect

import pytest

import serrate
from serrate import errors

NAMES = {"ConfigError", "ExportError", "LoadError", "Predictor", "RequestError", "SerrateError", "export", "load"}
CODES = {
    "MalformedBody": "malformed_body",
    "ModelNotFound": "model_not_found",
    "TooLarge": "too_large",
    "UnsupportedMediaType": "unsupported_media_type",
    "UnknownFeature": "unknown_feature",
    "MissingFeature": "missing_feature",
    "IdOutOfRange": "id_out_of_range",
    "InvalidRequest": "invalid_request",
    "Overloaded": "overloaded",
    "ModelError": "model_error",
    "NotReady": "not_ready",
    "DeadlineExceeded": "deadline_exceeded",
}
LOAD_KEYWORDS = (
    "device threads cache_dir imports out_of_range table_dtype tables_on_host max_rows max_ids batch_rows batch_ids"
)


def test_the_package_exports_its_public_names():
    assert set(serrate.__all__) >= NAMES
    assert all(getattr(serrate, name) for name in NAMES)
    assert isinstance(serrate.__version__, str)


@pytest.mark.parametrize(
    ("function", "positional", "keywords"),
    [
        (lambda: serrate.export, "model example_inputs path", ""),
        (lambda: serrate.load, "path", LOAD_KEYWORDS),
        (lambda: serrate.Predictor.predict, "self", "instances inputs shared rows outputs"),
        (lambda: serrate.Predictor.close, "self", ""),
    ],
    ids=["export", "load", "predict", "close"],
)
def test_a_function_keeps_its_parameters_and_requires_no_others(function, positional, keywords):
    signature, positional = inspect.signature(function()), positional.split()
    assert list(signature.parameters)[: len(positional)] == positional
    assert set(signature.parameters) >= set(keywords.split())
    signature.bind(*positional)
    signature.bind(**dict.fromkeys([*positional, *keywords.split()]))


def test_every_error_is_a_serrate_error():
    assert issubclass(serrate.ExportError, serrate.SerrateError)
    for name in ("SerrateError", "ConfigError", "LoadError", "RequestError"):
        assert getattr(serrate, name) is getattr(errors, name)
        assert issubclass(getattr(serrate, name), serrate.SerrateError)


@pytest.mark.parametrize(("name", "code"), CODES.items())
def test_a_request_error_has_its_code_and_a_path(name, code):
    error = getattr(errors, name)("what is wrong", "inputs.x")
    assert isinstance(error, serrate.RequestError)
    assert (error.code, str(error), error.path) == (code, "what is wrong", "inputs.x")
