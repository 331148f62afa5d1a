"""The errors that Tilework raises on purpose."""

from tilework.core.location import Location


class TileworkError(Exception):
    """The base of every error that Tilework raises on purpose."""


class ModelError(TileworkError):
    """A model is damaged or invalid, or uses something that Tilework does not support."""


class InputError(TileworkError, ValueError):
    """An input or argument does not fit the model or kernel that it was given to."""


class CompileError(TileworkError):
    """A kernel cannot be compiled."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        return f"{self.message}\n{self.location.excerpt()}" if self.location else self.message


class DeviceError(TileworkError):
    """A device is absent, or failed to do what was asked."""
