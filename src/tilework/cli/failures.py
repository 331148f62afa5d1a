"""Turns what a user can put right into a message and exit status 2, for every command and option."""

from typing import Any

import typer
from typer.core import TyperGroup

from tilework.core.errors import TileworkError


class ShortErrors(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # the reader has seen enough, and typer ends quietly
        except (TileworkError, OSError, MemoryError) as error:
            from tilework.cli.terminal import note

            note(f"error: {_message(error)}")
            raise typer.Exit(2) from None


def _message(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
