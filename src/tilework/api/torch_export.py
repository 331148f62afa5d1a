"""Converts a model of PyTorch's to ONNX in memory, with PyTorch's own exporter."""

import logging
import math
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx
import torch

from tilework.api.torch_fidelity import faithful_model
from tilework.core.errors import InputError, ModelError, TileworkError
from tilework.executor.model_source import ModelSource
from tilework.importer.element_types import element_type
from tilework.system.forks import lazy_imports
from tilework.system.logs import logged_compile
from tilework.system.shortage import raise_if_out_of_memory

_MOST_BYTES_IN_MEMORY = 1900 << 20  # of weights; protobuf cannot serialize a message of 2 GiB


def exported_source(given: Any, example: Any) -> ModelSource:
    """Make a source from a module with its example inputs, an `ExportedProgram` or an `ONNXProgram`."""
    name = type(given).__name__
    subject = f"the module {name}" if isinstance(given, torch.nn.Module) else f"an {name}"
    if isinstance(given, torch.nn.Module):
        program = to_onnx(given, subject, **_arguments(example))
    elif not isinstance(given, torch.export.ExportedProgram | torch.onnx.ONNXProgram):
        raise InputError(f"a model of PyTorch's is a torch.nn.Module, an ExportedProgram or an ONNXProgram, not {name}")
    elif example is not None:
        raise InputError(f"example is only for a torch.nn.Module, and an {name} has its shapes already")
    else:
        program = given if isinstance(given, torch.onnx.ONNXProgram) else to_onnx(given, subject)
    return source_of(faithful_model(program), subject)


def _arguments(example: Any) -> dict[str, Any]:
    """Turn `example` into the exporter's `args` or `kwargs`."""
    if isinstance(example, Mapping):
        return {"kwargs": dict(example)}
    if isinstance(example, torch.Tensor):
        return {"args": (example,)}
    if isinstance(example, tuple | list):
        return {"args": tuple(example)}
    found = "none was given" if example is None else f"not {type(example).__name__}"
    raise InputError(f"a torch.nn.Module needs a tuple or dict of tensors, as in example=(x,); {found}")


def to_onnx(model: Any, subject: str, **options: Any) -> Any:
    """Export a module or an `ExportedProgram` as an `ONNXProgram`, with `torch.onnx.export`'s `options`.

    `subject` names it in the log and in errors.
    """
    if not find_spec("onnxscript"):
        raise TileworkError("PyTorch needs onnxscript to export a model\nhint: pip install 'tilework[torch]'")
    try:
        with logged_compile(subject, "PyTorch's models go through ONNX", "exported"), _quiet_exporter(), lazy_imports():
            from tilework.api.torch_translations import TRANSLATIONS

            options |= {"custom_translation_table": TRANSLATIONS, "optimize": False}
            program: Any = torch.onnx.export(model, dynamo=True, verbose=False, **options)
            _simplify(program.model)
            return program
    except Exception as error:  # it runs the user's `forward`, which may raise anything
        raise_if_out_of_memory(error)
        cause: BaseException = error
        while cause.__cause__:  # the outer messages only say how to file a bug
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise ModelError(f"PyTorch cannot export {subject} to ONNX: {type(cause).__name__}: {reason}") from error


def _simplify(model: Any) -> None:
    """Run the exporter's optimizer without its rewrite rules, which change results.

    They match constants only approximately, so they drop the epsilon from `x / (norm + 1e-8)`.
    """
    with lazy_imports():
        from onnxscript import ir, optimizer

    passes = ir.passes.common
    optimizer.inline(model)
    for _ in range(2):  # a round's folding shows the next one more shapes
        optimizer.fold_constants(model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(model)
    for each in (passes.RemoveUnusedOpsetsPass, passes.OutputFixPass, passes.NameFixPass):
        each()(model)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide what the exporter says about itself: that torchvision is absent, and that its own code is deprecated."""
    registration = logging.getLogger("torch.onnx._internal.exporter._registration")

    def is_wanted(record: logging.LogRecord) -> bool:
        return "torchvision" not in record.getMessage()

    registration.addFilter(is_wanted)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    finally:
        registration.removeFilter(is_wanted)


def source_of(model: onnx.ModelProto, name: str) -> ModelSource:
    """Make a source from a model, which is used up. `name` is for the log.

    One that is too large to serialize goes to a temporary folder, which lasts as long as the source.
    """
    sizes = (math.prod(each.dims) * element_type(each.data_type).itemsize for each in model.graph.initializer)
    if sum(sizes) <= _MOST_BYTES_IN_MEMORY:
        return replace(ModelSource.of(model), name=name)
    folder = Path(tempfile.mkdtemp(prefix="tilework-"))
    try:
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
        source = replace(ModelSource.of(folder / "model.onnx"), name=name)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(source, _remove, folder, os.getpid())
    return source


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a child of `fork` leaves it to the parent
        shutil.rmtree(folder, ignore_errors=True)
