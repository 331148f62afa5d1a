"""Loads a language model for a command, with a progress bar."""

from dataclasses import dataclass

from tilework.cli.terminal import progress_bar
from tilework.llm.engine import Engine
from tilework.llm.files.description import ModelFiles
from tilework.llm.files.sources import locate
from tilework.llm.loading import check_options, load_engine


@dataclass(frozen=True)
class LoadRequest:
    """The arguments of `llm.load`."""

    source: str
    weights: str | None
    context: int | None
    device: str
    threads: int | None

    def load(self) -> tuple[Engine, ModelFiles]:
        check_options(self.weights, self.context, self.threads)
        path = locate(self.source)  # before the bar, since a download draws its own
        with progress_bar() as progress:
            return load_engine(path, self.weights, self.context, self.device, self.threads, progress)
