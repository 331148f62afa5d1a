"""ONNX Runtime's `InferenceSession`, implemented with `tilework.compile`."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilework.api.compile import compile
from tilework.api.declarations import declarations_of
from tilework.api.sources import model_source
from tilework.compat.onnxruntime import errors
from tilework.compat.onnxruntime.arguments import ModelMetadata, NodeArg, metadata, node_arg
from tilework.compat.onnxruntime.io_binding import IOBinding
from tilework.compat.onnxruntime.options import RunOptions, SessionOptions
from tilework.compat.onnxruntime.process import settings
from tilework.compat.onnxruntime.providers import CPU, ProviderOptions, Providers, load_on_first
from tilework.compat.onnxruntime.values import OrtValue
from tilework.core.errors import CompileError, DeviceError, InputError, ModelError, TileworkError
from tilework.executor.signature import nearest_hint
from tilework.runtime import interrupts
from tilework.system.forks import lazy_imports
from tilework.system.shortage import shortage_message

if TYPE_CHECKING:
    from concurrent.futures import Future

    from tilework.compat.onnxruntime.profiling import Profile

_COUNTERPARTS: dict[type[Exception], type[Exception]] = {
    InputError: errors.InvalidArgument,
    ModelError: errors.Fail,
    CompileError: errors.Fail,
    DeviceError: errors.EPFail,
    MemoryError: errors.RuntimeException,
}
_TRANSLATED = tuple(_COUNTERPARTS)


def _message(error: Exception) -> str:
    return shortage_message(error) if isinstance(error, MemoryError) else str(error) or type(error).__name__


def _counterpart(error: Exception) -> Exception:
    """Translate one of Tilework's errors to the one that ONNX Runtime would raise."""
    return next(theirs(_message(error)) for ours, theirs in _COUNTERPARTS.items() if isinstance(error, ours))


def _check_options(name: str, given: object, kind: type) -> None:
    if given is not None and not isinstance(given, kind):
        found = f"{type(given).__module__}.{type(given).__name__}"
        raise TypeError(f"{name} takes a {kind.__name__} of {__package__}, not a {found}")


def _unwrapped(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each `OrtValue` among the feeds with its contents, on the host."""
    plain = {name: x.numpy() if x.is_tensor() else x._value for name, x in feeds.items() if isinstance(x, OrtValue)}
    return {**feeds, **plain}


class InferenceSession:
    """A compiled model with the methods of `onnxruntime.InferenceSession`."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        _check_options("sess_options", sess_options, SessionOptions)
        # ONNX Runtime has these three, and `_providers` and `_provider_options`, and clients read them.
        self._sess_options = sess_options or SessionOptions()
        self._enable_fallback = kwargs.get("enable_fallback", 1) in (1, "1")
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        try:
            self._source = model_source(path_or_bytes)
            self._declared = declarations_of(self._source)
        except ModelError as error:
            is_there = self._model_path is None or os.path.exists(self._model_path)
            raise (errors.InvalidProtobuf if is_there else errors.NoSuchFile)(str(error)) from None
        except MemoryError as error:
            raise _counterpart(error) from None
        self._input_names = dict.fromkeys(x["name"] for x in self._declared["inputs"] + self._declared["overridable"])
        self._profile = self._start_profile() if self._sess_options.enable_profiling else None
        with self._span("session_initialization"):
            self._load(providers or self._sess_options._providers, provider_options)
        if self._profile:
            weakref.finalize(self, self._profile.end)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Run the model, and return the named outputs in order. With no names, return every output."""
        names = self._accept(output_names, input_feed, run_options)
        self._check_outputs(names)
        if OrtValue in map(type, input_feed.values()):
            input_feed = _unwrapped(input_feed)
        try:
            if run_options is None and self._profile is None:
                results = self._model.run(input_feed)
            else:
                with self._running(run_options):
                    results = self._model.run(input_feed)
        except _TRANSLATED as error:
            raise _counterpart(error) from None
        return [results[name] for name in names]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Run the model on bound inputs, and write the bound outputs. Any failure is a `RuntimeError`."""
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise ValueError("run_with_iobinding takes what this session's io_binding has returned")
        _check_options("run_options", run_options, RunOptions)
        try:
            if not iobinding._outputs:
                raise InputError("no output is bound")
            self._check_outputs(iobinding._outputs)
            with self._running(run_options):
                iobinding._run(self._model, self._declared["caches"], self._output_types)
        except (TileworkError, MemoryError) as error:
            raise errors.BindingError(_message(error)) from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, with inputs that may lie on a GPU. The outputs are on the host."""
        names, binding = self._accept(output_names, input_dict_ort_values, run_options), IOBinding(self)
        self._check_outputs(names)
        try:
            for name, value in input_dict_ort_values.items():
                binding.bind_ortvalue_input(name, value)
        except errors.BindingError as error:
            raise errors.InvalidArgument(str(error)) from None
        for name in names:
            binding.bind_output(name)
        try:
            with self._running(run_options):
                binding._run(self._model, {}, self._output_types)
        except _TRANSLATED as error:
            raise _counterpart(error) from None
        return [binding._outputs[name].value for name in names]

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id, vendor_id)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Start a run, and return at once.

        On another thread, `callback` then gets the outputs, `user_data`, and an error's message or an empty string.
        """
        names, caller = self._accept(output_names, input_feed, run_options), threading.current_thread()

        def report(request: "Future[dict[str, Any]]") -> None:
            try:
                self._check_outputs(names)
                results = request.result()
            except Exception as error:
                callback([], user_data, _message(error))
            else:
                callback([results[name] for name in names], user_data, "")

        def when_done(request: "Future[dict[str, Any]]") -> None:
            # A request that has already ended calls back at once, but the caller may hold a lock that `callback` takes.
            if threading.current_thread() is caller:
                threading.Thread(target=report, args=[request]).start()
            else:
                report(request)

        try:
            with interrupts.checking(run_options._check if run_options else None):
                request = self._submit(_unwrapped(input_feed))
        except MemoryError as error:
            raise _counterpart(error) from None
        request.add_done_callback(when_done)

    def get_inputs(self) -> list[NodeArg]:
        return self._arguments("inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._arguments("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(node_arg, self._declared["overridable"]))

    def get_modelmeta(self) -> ModelMetadata:
        return metadata(self._declared)

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._provider_options.items()}

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        self._load(providers, provider_options)

    def disable_fallback(self) -> None:
        """Make `set_providers` raise when a provider cannot load the model. A run never moves to another device."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def end_profiling(self) -> str:
        """Write the trace that `enable_profiling` has asked for, and return its path. Without one, that is empty."""
        return self._profile.end() if self._profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.started if self._profile else 0

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Do nothing, since a GPU's recorded runs are kept and dropped automatically."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Do nothing, since no provider has such options."""

    def _start_profile(self) -> "Profile":
        with lazy_imports():
            from tilework.compat.onnxruntime.profiling import Profile

        try:
            return Profile(self._sess_options.profile_file_prefix)
        except InputError as error:
            raise _counterpart(error) from None

    def _span(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._profile.span(name) if self._profile and self._profile.is_open else contextlib.nullcontext()

    @contextlib.contextmanager
    def _running(self, options: RunOptions | None) -> Iterator[None]:
        """Profile a run if the session asks for that, and let its options stop it."""
        with self._span("model_run"), interrupts.checking(options._check if options else None):
            if options:
                options._check()
            yield

    def _submit(self, feeds: Mapping[str, Any]) -> "Future[dict[str, Any]]":
        if self._profile and self._profile.is_open:
            return self._profile.follow(lambda: self._model.submit(feeds))
        return self._model.submit(feeds)

    def _load(self, providers: Providers, provider_options: ProviderOptions) -> None:
        options = self._sess_options
        threads = options.intra_op_num_threads if options.use_per_session_threads else settings.threads
        try:
            load = functools.partial(
                compile, self._source, threads=threads if threads > 0 else None, shapes=self._overrides()
            )
            provider, model = load_on_first(providers, provider_options, load, self._enable_fallback)
        except _TRANSLATED as error:
            raise _counterpart(error) from None
        self._model, self._provider_options = model, {provider.name: provider.options, CPU: {}}
        self._providers = list(self._provider_options)
        self._outputs = [each["name"] for each in self._declared["outputs"]]
        self._output_types = {each.name: each.type for each in self.get_outputs()}
        if settings.seed is not None:
            model._fix_seed(settings.seed)
        if self._profile:
            self._profile.provider = provider.name
        self._required = dict.fromkeys(info.name for info in model.inputs if not info.optional).keys()

    def _overrides(self) -> dict[str, int]:
        """The sizes that the session's options fix, by dimension.

        An override of one that the model lacks is ignored.
        """
        sizes, options = {}, self._sess_options
        for each in self._declared["inputs"]:
            for axis, (name, denotation) in enumerate(zip(each["shape"] or (), each["denotations"], strict=True)):
                if not isinstance(name, int):
                    size = options._by_name.get(name or "", options._by_denotation.get(denotation.lower()))
                    if size is not None:
                        sizes[name or f"{each['name']}.{axis}"] = size
        return sizes

    def _arguments(self, side: str) -> list[NodeArg]:
        inputs, outputs = self._declared["inputs"], self._declared["outputs"]
        names = {size for each in inputs for size in each["shape"] or () if isinstance(size, str)}
        found = {info.name: info for info in getattr(self._model, side)}
        return [node_arg(each, found.get(each["name"]), names) for each in (inputs if side == "inputs" else outputs)]

    def _accept(self, output_names: Iterable[str] | None, feeds: Mapping[str, Any], options: object) -> list[str]:
        """Raise what ONNX Runtime raises before it starts a run, and give the names of the wanted outputs."""
        if not self._required <= feeds.keys():
            missing = [name for name in self._required if name not in feeds]
            hint = "".join(nearest_hint(name, missing) for name in feeds if name not in self._required)
            raise ValueError(f"no value was given for {', '.join(map(repr, missing))}{hint}")
        if isinstance(output_names, str):
            raise TypeError(f"output_names is a list, as in [{output_names!r}]")
        _check_options("run_options", options, RunOptions)
        return list(output_names or self._outputs)

    def _check_outputs(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._output_types:
                raise errors.InvalidArgument(f"the model has no output {name!r}{nearest_hint(name, self._outputs)}")
