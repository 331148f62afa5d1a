"""A model's declared inputs, outputs and metadata. They are cached, so that reading them needs no `onnx`."""

import json
from typing import TypedDict

from tilework.executor.model_source import ModelSource
from tilework.runtime import cache
from tilework.system.forks import lazy_imports
from tilework.system.shortage import memory_errors


class Declared(TypedDict):
    """One input, output or initializer, as the model's file declares it."""

    name: str
    type: str | None  # in ONNX's spelling, as in "tensor(float)"
    shape: list[int | str | None] | None
    denotations: list[str]


class Declarations(TypedDict):
    """All that a model's file says about the model, apart from its nodes and weights."""

    inputs: list[Declared]
    outputs: list[Declared]
    overridable: list[Declared]  # the initializers that are listed as inputs too
    caches: dict[str, str]  # for each output that is an input with some elements replaced, that input
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int | None
    metadata: dict[str, str]


@memory_errors()
def declarations_of(source: ModelSource) -> Declarations:
    """Read a model's declarations from the cache, or else from its file."""
    key = cache.key("declarations", source.digest)
    if (text := cache.load(key)) is None:
        with lazy_imports():
            from tilework.importer.declarations import read_declarations

        text = json.dumps(read_declarations(source.content)).encode()
        if not source.has_changed():
            cache.store(key, [text])
    declarations: Declarations = json.loads(text)
    return declarations


@memory_errors()
def data_files_of(source: ModelSource) -> list[str]:
    """List the files of a model's external data, relative to its folder, from the cache or else from its file."""
    key = cache.key("data_files", source.digest)
    if (text := cache.load(key)) is None:
        with lazy_imports():
            from tilework.importer.external_data import data_files
            from tilework.importer.loading import read_model

        text = json.dumps(data_files(read_model(source.content))).encode()
        if not source.has_changed():
            cache.store(key, [text])
    names: list[str] = json.loads(text)
    return names
