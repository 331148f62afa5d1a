"""`SessionOptions` and `RunOptions`. Options that mean nothing to Tilework are stored, and have no effect."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum

from tilework.compat.onnxruntime import errors


class _Choice(IntEnum):
    __str__ = Enum.__str__


class ExecutionMode(_Choice):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Choice):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class GraphOptimizationLevel(_Choice):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@dataclass(slots=True, eq=False, kw_only=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"no entry {key!r} has been added to this {type(self).__name__}")
        return self._entries[key]


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions(_Options):
    """A session's options. Only the threads, profiling, free dimension overrides and added providers take effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _providers: list[tuple[str, Mapping[str, str]]] = field(default_factory=list, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._by_denotation[denotation.lower()] = size

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        self._providers.append((name, dict(options)))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str, /) -> None:
        """Ignore the library. A model that needs one of its operators is refused, with that operator's name."""

    def set_load_cancellation_flag(self, cancel: bool, /) -> None:
        """Do nothing, since a load cannot be cancelled."""

    def add_initializer(self, *arguments: object) -> None:
        raise errors.NotImplemented("weights must come from the model or its external data, or be fed to run")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions(_Options):
    """A run's options. Setting `terminate`, from any thread, stops the runs that were given them."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def _check(self) -> None:
        if self.terminate:
            raise errors.Fail("the run was stopped, since the terminate flag of its options is set")
