"""Runs a compiled decoder on sequences of tokens, each with its own pages of one key-value cache."""

from __future__ import annotations

import json
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.api.blocks import BlockProvider
from tilework.core.errors import InputError
from tilework.core.options import CompileOptions, Precision
from tilework.executor.executable import BlockExecutable
from tilework.executor.loaded_block import checked_threads
from tilework.executor.model_source import ModelSource
from tilework.llm.checkpoint import Config, Weights
from tilework.llm.kv_cache import PagePool
from tilework.runtime import dump
from tilework.runtime.backend import Backend
from tilework.runtime.tuning_records import TuningRecords
from tilework.system import host
from tilework.system.forks import Lock, lazy_imports
from tilework.system.logs import logged_compile
from tilework.system.progress import Progress, silent

CHUNK_TOKENS = 256  # of a prompt, in one run. It bounds the working memory, and still repays reading the weights


class Engine:
    """A decoder that is compiled and loaded on a device. Threads may share it, and their feeds run one at a time.

    `identity` names the weights in the disk cache, so it must change whenever they do. If the cache has them,
    `read_weights` is not called and the compiler is not imported. `context` is the most tokens in one sequence.
    """

    config: Config
    context: int
    from_cache: bool

    def __init__(
        self,
        config: Config,
        read_weights: Callable[[], Weights],
        identity: str,
        context: int,
        backend: Backend,
        threads: int | None = None,
        progress: Progress = silent,
    ) -> None:
        check_context(context)
        source = ModelSource.of(json.dumps(["decoder", identity, config.to_json()]).encode())
        options = CompileOptions(precision=Precision.on(backend.target), dump=dump.folder_from_environment())
        provider = BlockProvider(source, options, backend, checked_threads(threads), TuningRecords(source.digest))
        block = provider.load(None)
        self.config, self.context = config, int(context)
        self.from_cache = block is not None
        if block is None:
            with lazy_imports():
                from tilework.llm.decoder import decoder_graph

            with logged_compile("a language model", "it is not in the cache"), backend.compiling():
                graph = decoder_graph(config, read_weights(), backend.target.reads_float16)
                block = provider.compile(graph, None, progress)
            del graph
            host.return_freed_memory()  # the graph had a copy of most of the weights
        cache = block.inputs[0]
        page_shape = [size for size in cache.shape or () if isinstance(size, int)]
        self.block, self._trimmer = block, provider.trimmer
        self._pool, self._lock = PagePool(backend, page_shape, cache.dtype, self.context), Lock()
        self._executable = BlockExecutable(block, provider.trimmer, provider.seeds)

    def sequence(self) -> Sequence:
        """Start an empty sequence."""
        return Sequence(self)

    def feed(self, sequences: Iterable[Sequence], ids: Iterable[int]) -> NDArray[np.float32]:
        """Append one token to each sequence, as one batch. Returns the logits, with a row for each."""
        if not isinstance(sequences, Iterable):
            raise InputError(f"a batch is a list of sequences, not {sequences!r}")
        batch, tokens = list(sequences), self._checked_tokens(ids)
        for each in batch:
            if not isinstance(each, Sequence):
                raise InputError(f"a batch holds sequences from this model's sequence(), not {type(each).__name__}")
            if each._engine is not self:
                raise InputError("a sequence in the batch belongs to another model")
        if len(set(batch)) < len(batch):
            raise InputError("a sequence is in the batch twice")
        if len(batch) != len(tokens):
            raise InputError(f"a batch takes one token for each sequence, not {len(tokens)} for {len(batch)}")
        return self._append(batch, [[token] for token in tokens])

    def _checked_tokens(self, ids: Any) -> list[int]:
        if not (tokens := checked_tokens(ids, self.config.vocabulary_size)):
            raise InputError("there are no tokens to feed")
        return tokens

    def _append(self, sequences: list[Sequence], rows: list[list[int]]) -> NDArray[np.float32]:
        """Append a row of tokens to each sequence, a chunk at a time, and return the logits after each row."""
        count, owners = len(rows[0]), [each._owner for each in sequences]
        # Chunks are of even length, since a short last one would read all the weights for a few tokens.
        step = math.ceil(count / math.ceil(count / CHUNK_TOKENS))
        with self._lock:
            starts = [each._length for each in sequences]
            if (longest := max(starts)) + count > self.context:
                raise InputError(
                    f"the context is full: it holds {self.context} tokens, and {count} cannot follow {longest}\n"
                    "hint: rewind the sequence, or load the model with a larger context"
                )
            try:
                self._pool.reserve(owners, [start + count for start in starts])
                for at in range(0, count, step):
                    end = min(at + step, count)
                    logits = self._run(
                        tables=self._pool.tables(owners, longest + end),
                        tokens=[row[at:end] for row in rows],
                        positions=[list(range(start + at, start + end)) for start in starts],
                        wanted=[end - at - 1] if end == count else [],
                    )
                for each in sequences:
                    each._length += count
            except BaseException:
                for each, start in zip(sequences, starts, strict=True):
                    each.rewind(start)
                raise
        return logits

    def _run(self, **integers: list[Any]) -> NDArray[np.float32]:
        """Run the block once, on the cache and the other inputs that `decoder.py` lists."""
        feeds = {name: np.array(values, np.int32) for name, values in integers.items()}
        feeds["cache"] = self._pool.array
        self._trimmer.count_request()
        if results := self._executable.run_feeds(feeds):
            return np.asarray(results["logits"])
        # A GPU has no native driver, and nor has a run that the profiler follows.
        inputs = [feeds[x.name] for x in self.block.inputs]
        axes = (zip(x.shape or (), feeds[x.name].shape, strict=True) for x in self.block.inputs)
        bound = self.block.bound_within_plan({name: n for each in axes for name, n in each if isinstance(name, str)})
        assert bound, "the graph has no shape guards"
        return np.asarray(self.block.run_stored(bound, inputs)[0])


class Sequence:
    """The tokens of one text so far, as their keys and values. Its memory is freed when it is dropped."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine = engine
        self._owner: object = object()  # of its pages; the pool must not keep the sequence itself alive
        self._length: int = 0
        weakref.finalize(self, engine._pool.drop, self._owner)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Sequence of {self._length} tokens>"

    def __reduce__(self) -> Any:
        raise TypeError("a sequence cannot be copied or pickled; feed its tokens to a new one")

    def feed(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """Append tokens, and return the logits after the last. If it fails or is interrupted, nothing is appended."""
        logits: NDArray[np.float32] = self._engine._append([self], [self._engine._checked_tokens(ids)])[0]
        return logits

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        with self._engine._lock:
            if not _is_integer(length) or not 0 <= length <= self._length:
                raise InputError(f"a sequence of {self._length} tokens cannot be rewound to a length of {length!r}")
            self._length = int(length)
            self._engine._pool.truncate(self._owner, self._length)


def check_context(context: Any) -> None:
    if not _is_integer(context) or not 0 < context < 2**31:
        raise InputError(f"context must be a positive number of tokens, below 2**31, not {context!r}")


def checked_tokens(ids: Any, vocabulary_size: int) -> list[int]:
    """Validate a user's tokens."""
    if type(ids) is list and all(type(token) is int and 0 <= token < vocabulary_size for token in ids):
        return ids[:]  # each token that is generated comes this way, when the interpreter's caches are cold
    given = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        hint = "; encode text first" if isinstance(given, str | bytes) else ""
        raise InputError(f"tokens must be a list of integers, not {type(given).__name__}{hint}")
    tokens = list(given)
    for token in tokens:
        if not _is_integer(token):
            raise InputError(f"a token must be an integer, not {type(token).__name__}")
        if not 0 <= token < vocabulary_size:
            raise InputError(f"the token {token} is not between 0 and {vocabulary_size - 1}")
    return list(map(int, tokens))


def _is_integer(x: object) -> bool:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)
