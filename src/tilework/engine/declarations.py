"""What a model's file says of itself, beyond what a plan needs. It is cached, so that reading it needs no `onnx`."""

import json
from typing import TypedDict

from tilework.core.shortage import memory_errors
from tilework.engine.identity import Source
from tilework.runtime import cache


class Declared(TypedDict):
    name: str
    type: str | None  # in ONNX's spelling, as in "tensor(float)"
    shape: list[int | str | None] | None
    denotations: list[str]


class Declarations(TypedDict):
    inputs: list[Declared]
    outputs: list[Declared]
    overridable: list[Declared]  # the initializers that are listed as inputs too
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int | None
    metadata: dict[str, str]


@memory_errors()
def declarations_of(source: Source) -> Declarations:
    key = cache.key("declarations", source.digest)
    if (text := cache.load(key)) is None:
        from tilework.importer.declarations import read_declarations

        text = json.dumps(read_declarations(source.content)).encode()
        if not source.has_changed():
            cache.store(key, [text])
    declarations: Declarations = json.loads(text)
    return declarations
