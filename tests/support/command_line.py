"""Runs the `tilework` command in this process."""

from typer.testing import CliRunner, Result

from tilework.cli.app import app


def invoke(*arguments: object) -> Result:
    """What would be a traceback for a user is raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
