"""ONNX Runtime's exception classes. Here each is a `TileworkError` too."""

from tilework.core.errors import TileworkError

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(TileworkError):
    """A model is invalid or unsupported, or a run was terminated."""


class InvalidArgument(TileworkError):
    """An input, or the name of an output, does not fit the model."""


class NoSuchFile(TileworkError):
    """The model's file does not exist."""


class InvalidProtobuf(TileworkError):
    """The file is not an ONNX model."""


class EPFail(TileworkError):
    """The device failed."""


class RuntimeException(TileworkError):
    """Memory ran out."""


class NotImplemented(TileworkError):
    """An option would change the results, and Tilework lacks it."""


class BindingError(TileworkError, RuntimeError):
    """A buffer cannot be made or bound, or a run with bindings has failed. ONNX Runtime raises `RuntimeError`."""


# The rest are never raised, and are here for the handlers that name them.
class NoModel(TileworkError): ...


class EngineError(TileworkError): ...


class ModelLoaded(TileworkError): ...


class InvalidGraph(TileworkError): ...


class ModelLoadCanceled(TileworkError): ...


class ModelRequiresCompilation(TileworkError): ...


class NotFound(TileworkError): ...


class DeviceReset(TileworkError): ...
