"""`@autotune` and `@heuristics`: wrappers that choose some of a kernel's arguments at each launch."""

from __future__ import annotations

import functools
import inspect
import math
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.core.errors import CompileError, InputError
from tilework.language import timing
from tilework.language.jit import Kernel
from tilework.language.launch import Grid, Launch, Launcher, is_interpreting, recorder
from tilework.language.shortcut import OPTIONS, settings
from tilework.runtime import cache
from tilework.tile.printer import to_text

Hook = Callable[..., Any]
_TIME = struct.Struct("<d")


@dataclass(eq=False)
class Config:
    """Values for some of a kernel's parameters. `pre_hook` is called with every argument by name before a launch.

    The other fields matter only to a kernel that has a parameter of that name.
    """

    kwargs: Mapping[str, Any]
    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    pre_hook: Hook | None = None

    def all_kwargs(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in OPTIONS} | dict(self.kwargs)


@dataclass(frozen=True)
class _Options:
    """The parameters of `autotune` that steer its trials."""

    prune_configs_by: Mapping[str, Any]
    reset_to_zero: Sequence[str]
    restore_value: Sequence[str]
    pre_hook: Hook | None
    post_hook: Hook | None
    do_bench: Hook


class _Wrapper:
    def __init__(self, fn: Any) -> None:
        if not isinstance(fn, Kernel | _Wrapper):
            raise CompileError(f"this decorator goes above @jit, but it was given {fn!r}")
        self.fn, self.__doc__ = fn, fn.__doc__
        self._launcher: Launcher = fn._launcher
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = self._launcher.signature.parameters.items()
        self._positional = [name for name, each in parameters if each.kind in kinds]
        self._defaults = {name: each.default for name, each in parameters if each.default is not each.empty}

    def __getitem__(self, grid: Grid) -> Callable[..., Any]:
        return functools.partial(self._launch, grid)

    def warmup(self, *arguments: Any, grid: Grid = (1,), **keywords: Any) -> Any:
        return self.fn.warmup(*arguments, grid=grid, **self._complete(grid, arguments, keywords))

    def _launch(self, grid: Grid, /, *arguments: Any, **keywords: Any) -> Any:
        return self.fn[grid](*arguments, **self._complete(grid, arguments, keywords))

    def _prepare(self, grid: Grid, arguments: Sequence[Any], keywords: dict[str, Any]) -> Launch:
        return self.fn._prepare(grid, arguments, self._complete(grid, arguments, keywords))

    def _named(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        return self._defaults | dict(zip(self._positional, arguments, strict=False)) | keywords

    def _complete(self, grid: Grid, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        """The keywords, and those that this wrapper chooses."""
        raise NotImplementedError


class Heuristics(_Wrapper):
    def __init__(self, fn: Any, values: Mapping[str, Hook]) -> None:
        super().__init__(fn)
        self.values = dict(values)

    def _complete(self, grid: Grid, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        for name, rule in self.values.items():
            keywords = keywords | {name: rule(self._named(arguments, keywords))}
        return keywords


class Autotuner(_Wrapper):
    def __init__(self, fn: Any, configs: Sequence[Config], key: Sequence[str], options: _Options) -> None:
        super().__init__(fn)
        self.configs, self._key, self._options = list(configs) or [Config({})], list(key), options
        self.best_config: Config | None = None
        self.configs_timings: dict[Config, float] = {}  # in milliseconds, from the last choice
        self.cache: dict[Hashable, Config] = {}
        for name in (*key, *options.reset_to_zero, *options.restore_value):
            if name not in self._launcher.signature.parameters:
                raise InputError(f"autotune names {name!r}, which is not a parameter of {self._launcher.name}")

    def _complete(self, grid: Grid, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        named = self._named(arguments, keywords)
        if recorder.get():  # in a model there are no arrays to time on
            return self._keywords(self.configs[0], keywords)
        sizes = tuple(getattr(x, "shape", None) or repr(x) for x in map(named.get, self._key))
        key = sizes, *((x.dtype, getattr(x, "device", None)) for x in named.values() if hasattr(x, "dtype"))
        if (config := self.cache.get((key, *settings()))) is None:
            config = self.cache[key, *settings()] = self._choose(grid, arguments, keywords, key)
        self.best_config, keywords = config, self._keywords(config, keywords)
        if config.pre_hook:
            config.pre_hook(self._named(arguments, keywords))
        return keywords

    def _keywords(self, config: Config, keywords: dict[str, Any]) -> dict[str, Any]:
        if both := sorted(config.kwargs.keys() & keywords.keys()):
            raise InputError(f"{', '.join(both)} is given to {self._launcher.name} and also set by its autotuner")
        return config.all_kwargs() | keywords

    def _candidates(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Config]:
        configs, rules = self.configs, self._options.prune_configs_by
        if prune := rules.get("early_config_prune"):
            configs = list(prune(configs, dict(zip(self._positional, arguments, strict=False)), **keywords))
        if model := rules.get("perf_model"):
            count = rules.get("top_k", 1.0)
            count = max(1, int(count * len(self.configs))) if isinstance(count, float) else count
            configs = sorted(configs, key=lambda each: model(**self._named(arguments, self._keywords(each, keywords))))
            configs = configs[:count]
        if not configs:
            raise InputError(f"prune_configs_by left {self._launcher.name} no configuration")
        return configs

    def _choose(self, grid: Grid, arguments: Sequence[Any], keywords: dict[str, Any], key: Hashable) -> Config:
        configs = self._candidates(arguments, keywords)
        if len(configs) == 1 or is_interpreting():
            return configs[0]
        timings: dict[Config, float] = {}
        known: dict[str, float] = {}  # configurations that differ only in what is ignored here are timed once
        errors = []
        for config in configs:
            complete = self._keywords(config, keywords)
            named = self._named(arguments, complete)
            try:
                launch = self.fn._prepare(grid, arguments, complete)
                backend = launch.arguments.backend
                # The code is in the key, so an edit to the kernel, or a new configuration, is timed afresh.
                text = to_text(launch.specialisation.function)
                entry = cache.key("timing", text, config.kwargs, key, backend.target, backend.workers(None))
                if entry not in known:
                    if (stored := cache.load(entry)) is None:
                        cache.store(entry, [stored := _TIME.pack(self._time(launch, config, named))])
                    (known[entry],) = _TIME.unpack(stored)
                timings[config] = known[entry]
            except CompileError as error:  # such as tiles too large for this device
                errors.append(error)
                timings[config] = math.inf
        if len(errors) == len(configs):
            raise errors[0]
        self.configs_timings = timings
        return min(configs, key=timings.__getitem__)

    def _time(self, launch: Launch, config: Config, named: dict[str, Any]) -> float:
        options = self._options

        def trial() -> None:
            for name in options.reset_to_zero:
                _array(launch, named, name)[...] = 0
            for name in options.restore_value:
                restore(name)
            for hook in filter(None, (config.pre_hook, options.pre_hook)):
                hook(named)
            launch.run()
            if options.post_hook:
                options.post_hook(named, exception=None)

        # Whatever the kernel writes is put back, so that tuning never changes a result.
        written = launch.specialisation.written & launch.arguments.arrays.keys()
        touched = {*written, *options.restore_value, *options.reset_to_zero}
        with _restoring({name: _array(launch, named, name) for name in touched}) as restore:
            launch.compiled._loaded()
            return float(np.ravel(options.do_bench(trial, quantiles=(0.5, 0.2, 0.8)))[0])


def _array(launch: Launch, named: dict[str, Any], name: str) -> Any:
    """An argument in a form that can be copied and assigned to."""
    array = launch.arguments.arrays.get(name)
    if isinstance(array, np.ndarray):
        return array
    own = named.get(name)
    if not hasattr(own, "__setitem__") or not (hasattr(own, "clone") or hasattr(own, "copy")):
        raise InputError(f"autotune must save and restore '{name}', so it must be an array that can be copied")
    return own.detach() if hasattr(own, "detach") else own  # type: ignore[union-attr]


@contextmanager
def _restoring(arrays: dict[str, Any]) -> Iterator[Callable[[str], None]]:
    saved = {name: x.clone() if hasattr(x, "clone") else x.copy() for name, x in arrays.items()}

    def restore(name: str) -> None:
        arrays[name][...] = saved[name]

    try:
        yield restore
    finally:
        for name in arrays:
            restore(name)


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Hook | None = None,
    post_hook: Hook | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Hook | None = None,
    cache_results: bool = True,
) -> Callable[[Any], Autotuner]:
    """Launch with the quickest of `configs`. They are timed for each set of types and of values of the `key` arguments.

    Each configuration's time is kept in the disk cache. The arrays that the kernel writes are put back afterwards.
    `reset_to_zero` and `restore_value` name arrays to clear or put back before every trial too.
    """
    timer = functools.partial(timing.do_bench, warmup=5 if warmup is None else warmup, rep=25 if rep is None else rep)
    options = _Options(
        prune_configs_by or {}, reset_to_zero or (), restore_value or (), pre_hook, post_hook, do_bench or timer
    )
    return lambda fn: Autotuner(fn, configs, key, options)


def heuristics(values: Mapping[str, Hook]) -> Callable[[Any], Heuristics]:
    """Compute some arguments from the others. Each function gets those so far, as a dict."""
    return lambda fn: Heuristics(fn, values)
