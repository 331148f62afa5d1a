"""The options of a profiling session, and their parser."""

from collections.abc import Collection
from dataclasses import dataclass

from tilework.core.errors import InputError
from tilework.runtime.discovery import KINDS

SAMPLING_BACKENDS = ("cpu", "cuda")
SUFFIXES = {"tree": ".hatchet", "trace": ".chrome_trace"}
_PROTON_BACKENDS = {"cupti": "cuda", "roctracer": "hip", "rocprofiler": "hip"}
_INTERVALS = range(20, 1_000_001)  # any shorter, and a thread would do little but take samples


@dataclass(frozen=True)
class Sampling:
    """The settings of the "pcsampling" mode."""

    interval: int | None = None  # in microseconds; each back end has its own default
    sampler: str = "auto"

    def __str__(self) -> str:
        interval = f":interval={self.interval}" if self.interval else ""
        return f"pcsampling{interval}" + f":sampler={self.sampler}" * (self.sampler != "auto")


@dataclass(frozen=True)
class Options:
    context: str
    data: str
    backend: str | None  # None for all
    sampling: Sampling | None
    hook: str | None

    def covers(self, backend: str | None) -> bool:
        """Whether the session records this back end. None stands for any."""
        return self.backend is None or backend in (None, self.backend)


def parse_options(context: object, data: object, backend: object, mode: object, hook: object) -> Options:
    kind = None if backend is None else _one_of("backend", backend, (*KINDS, *_PROTON_BACKENDS))
    options = Options(
        _one_of("context", "shadow" if context is None else context, ("shadow", "python")),
        _one_of("data", "tree" if data is None else data, SUFFIXES),
        kind and _PROTON_BACKENDS.get(kind, kind),
        None if mode is None or mode == "" else _parse_mode(mode),
        None if hook is None else _one_of("hook", hook, ("triton",)),
    )
    if options.sampling and options.backend not in (None, *SAMPLING_BACKENDS):
        raise InputError(cannot_sample(str(options.backend)))
    if options.sampling and options.data == "trace":
        raise InputError("a trace holds no samples; use data='tree' with pcsampling")
    return options


def cannot_sample(backend: str) -> str:
    """The message for a back end that has no sampler."""
    return f"the {backend} back end cannot sample, only time its kernels; {' and '.join(SAMPLING_BACKENDS)} can"


def _parse_mode(mode: object) -> Sampling:
    name, *settings = mode.split(":") if isinstance(mode, str) else [mode]
    _one_of("mode", name, ("pcsampling",))
    given = {
        _one_of("option of pcsampling", key, ("interval", "sampler")): value
        for key, _, value in (str(setting).partition("=") for setting in settings)
    }
    interval = given.get("interval")
    if interval is not None and not (interval.isdecimal() and len(interval) < 10 and int(interval) in _INTERVALS):
        raise InputError(f"interval is {_INTERVALS[0]} to {_INTERVALS[-1]} microseconds, not {interval!r}")
    sampler = _one_of("sampler", given.get("sampler", "auto"), ("auto", "perf", "timer"))
    return Sampling(None if interval is None else int(interval), sampler)


def _one_of(what: str, value: object, valid: Collection[str]) -> str:
    if not isinstance(value, str) or value not in valid:
        raise InputError(f"{value!r} is not a valid {what}; the valid ones are: {', '.join(valid)}")
    return value
