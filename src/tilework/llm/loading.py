"""`llm.load`: from a model's source to a `Model`, through the cache."""

from typing import Literal

from tilework.core.errors import InputError, ModelError
from tilework.executor.loaded_block import checked_threads
from tilework.llm.checkpoint import Weights
from tilework.llm.engine import Engine, check_context
from tilework.llm.files.description import ModelFiles
from tilework.llm.files.sources import Source, locate, open_files
from tilework.llm.model import Model
from tilework.runtime.backend import find_backend
from tilework.system.forks import lazy_imports
from tilework.system.progress import Progress, silent
from tilework.system.shortage import memory_errors, raise_if_out_of_memory


def load(
    source: Source,
    weights: Literal["int8", "int4"] | None = None,
    context: int | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Model:
    """Load a language model from a GGUF file, a folder of safetensors, or a name on the Hugging Face hub.

    `weights` is "int8" or "int4" to quantize a float model, and None keeps its weights as they are. `context` is the
    most tokens in one sequence: by default 4,096, or fewer if the model was trained on fewer. `device` and `threads`
    are as for `tilework.compile`. The first load compiles the model, and later ones come from the cache.
    """
    return Model(*load_engine(source, weights, context, device, threads))


@memory_errors()
def load_engine(
    source: Source,
    weights: str | None,
    context: int | None,
    device: str | None,
    threads: int | None,
    progress: Progress = silent,
) -> tuple[Engine, ModelFiles]:
    """Load the parts of a `Model`, and report progress."""
    check_options(weights, context, threads)
    backend = find_backend(device)
    try:
        files = open_files(locate(source))
        description = files.describe()
        size = description.default_context if context is None else int(context)
        config = description.config_for(size)

        def read_weights() -> Weights:
            found = files.read_weights(config)
            files.release()
            if weights is None:
                return found
            with lazy_imports():
                from tilework.llm.quantizing import quantize_weights

            return quantize_weights(found, config, "int8" if weights == "int8" else "int4", progress)

        engine = Engine(config, read_weights, f"{files.identity} {weights}", size, backend, threads, progress)
    except OSError as error:
        raise_if_out_of_memory(error)
        raise ModelError(f"cannot read {error.filename or source}: {error.strerror or error}") from None
    files.release()
    return engine, files


def check_options(weights: object, context: object, threads: object) -> None:
    """Validate the arguments of `load`, before anything is downloaded."""
    if weights not in (None, "int8", "int4"):
        raise InputError(f"weights must be 'int8', 'int4' or None, not {weights!r}")
    if context is not None:
        check_context(context)
    checked_threads(threads)
