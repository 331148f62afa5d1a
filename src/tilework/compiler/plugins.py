"""Plugins: runs a user's file for its operators and bindings, and puts its kernels in the place of the library's."""

import contextlib
import importlib.util
import inspect
import linecache
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from tilework.compiler import custom_operators
from tilework.compiler.bindings import ELEMENTWISE, Binding, anchor_of, is_hashable, matches, operand_types, takes
from tilework.compiler.expressions import Expr
from tilework.compiler.scheduling import Launch, Output, Schedule
from tilework.core.errors import CompileError, InputError
from tilework.core.options import CompileOptions, Operators, Plugin
from tilework.core.target import Target
from tilework.language.jit import Kernel
from tilework.language.sequences import sequence_like
from tilework.system.shortage import raise_if_out_of_memory


@dataclass(frozen=True)
class LoadedPlugin:
    """The operators and bindings that running a plugin has defined."""

    operators: Operators
    bindings: list[Binding]


@dataclass(frozen=True)
class BindingOutcomes:
    """Which bindings one plan followed, and why it did not follow the others."""

    followed: set[Binding]
    misfits: dict[Binding, str]  # each with the reason; a tuning that another binding overrides is not a misfit


_loaded: WeakKeyDictionary[Plugin, LoadedPlugin] = WeakKeyDictionary()


def load_plugin(plugin: Plugin) -> LoadedPlugin:
    """Run a plugin's text, once for all the plans of the model that it was read for."""
    if plugin not in _loaded:
        operators: dict[tuple[str, str], Any] = {}
        bindings = _run(plugin, {custom_operators.PLUGIN_OPERATORS: operators}).get("BINDINGS", [])
        if not isinstance(bindings, list | tuple) or not all(isinstance(each, Binding) for each in bindings):
            raise InputError(f"in the plugin {plugin.path}, BINDINGS must be a list of tilework.Binding")
        # An operator may define a kernel each time that it is called, which can be long after this.
        as_read = _source_as_read(str(plugin.path), plugin.text)
        _loaded[plugin] = LoadedPlugin({key: as_read(define) for key, define in operators.items()}, list(bindings))
    return _loaded[plugin]


def _run(plugin: Plugin, names: dict[str, Any]) -> dict[str, Any]:
    """Run a plugin's text as a module that starts with these globals, and return its globals."""
    file = str(plugin.path)
    module = types.ModuleType(f"tilework_plugin_{plugin.path.stem}")
    sys.modules[module.__name__] = module  # a dataclass looks its module up
    vars(module).update(names, __file__=file)
    try:
        code = compile(plugin.text, file, "exec", dont_inherit=True)
        with _source_as_read(file, plugin.text):
            exec(code, vars(module))
    except CompileError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(f"the plugin {file} failed: {custom_operators.explain(error, file)}") from error
    return vars(module)


@contextlib.contextmanager
def _source_as_read(file: str, text: bytes) -> Iterator[None]:
    """Have `@jit` take a kernel's source from this text, and not from the file, which may have changed since."""
    lines = [f"{line}\n" for line in importlib.util.decode_source(text).split("\n")]
    linecache.cache[file] = len(text), None, lines, file
    try:
        yield
    finally:
        linecache.cache.pop(file, None)


def operators_of(options: CompileOptions) -> Operators:
    """The custom operators of one compile: the process's, and over those its plugins'."""
    own = [load_plugin(each).operators for each in options.plugins]
    return {key: define for table in (options.operators, *own) for key, define in table.items()}


def bindings_of(options: CompileOptions, target: Target) -> list[Binding]:
    """The plugins' bindings that are meant for this target."""
    every = [binding for each in options.plugins for binding in load_plugin(each).bindings]
    return [each for each in every if each.only_on in (None, target.name)]


def replace_kernels(
    schedule: Schedule, bindings: Sequence[Binding], misfits: Mapping[Binding, str]
) -> tuple[Schedule, BindingOutcomes]:
    """Give each bound launch the user's kernel. Its operands, layouts and epilogue stay as selection made them.

    `misfits` are the bindings that the registry could not follow.
    """
    launches, misfits = list(schedule.launches), dict(misfits)
    followed = set()
    for binding in bindings:
        own = [at for at, launch in enumerate(schedule.launches) if _is_bound_by(launch, binding)]
        names = list(dict.fromkeys(schedule.launches[at].name for at in own))
        if not own:
            if binding.kernels or not _is_overridden(binding, schedule.launches):
                misfits.setdefault(binding, _how_it_runs(binding, schedule.launches))
        elif unused := [name for name in binding.kernels if name not in names]:
            misfits[binding] = f"it runs no kernel {unused[0]!r} with this configuration, but {' and '.join(names)}"
        elif any(launches[at].is_replaced and schedule.launches[at].name in binding.kernels for at in own):
            misfits[binding] = "another binding replaces its kernel too"
        elif binding.method == ELEMENTWISE and (unknown := [x for x in binding.config if not takes(binding, x)]):
            misfits[binding] = f"{ELEMENTWISE} has no setting {unknown[0]!r}"
        else:
            followed.add(binding)
            for at in own:
                if kernel := binding.kernels.get(schedule.launches[at].name):
                    launches[at] = _with_users_kernel(schedule.launches[at], binding, kernel)
    return replace(schedule, launches=launches), BindingOutcomes(followed - misfits.keys(), misfits)


def _is_bound_by(launch: Launch, binding: Binding) -> bool:
    if launch.choice:
        return launch.choice.binding is binding
    return binding.method == ELEMENTWISE and binding.node in launch.origin


def _is_overridden(binding: Binding, launches: Sequence[Launch]) -> bool:
    """Whether another binding has chosen for a node that this one matches."""
    return any(each.choice and each.choice.binding and matches(binding, each.choice.node) for each in launches)


def _how_it_runs(binding: Binding, launches: Sequence[Launch]) -> str:
    """Explain why no launch follows a binding, by saying how its node runs instead."""
    holders = [each for each in launches if binding.node in each.origin]
    own = [each for each in holders if not each.choice or anchor_of(each.choice.node) == binding.node]
    if not own:
        return f"it is fused into the kernel of {holders[0].origin[0]!r}" if holders else "no kernel computes it"
    for choice in dict.fromkeys(each.choice for each in own if each.choice):
        applies = binding.method in {each.method for each in choice.candidates}
        if applies and choice.binding and matches(binding, choice.node):
            return "another binding replaces its kernel too"
        if applies and not choice.binding:
            found, wanted = (", ".join(each) for each in (operand_types(choice.node), binding.operands or ()))
            return f"its operands are {found}, and not {wanted}"
    methods = dict.fromkeys(each.choice.method if each.choice else ELEMENTWISE for each in own)
    return f"it runs by {' and '.join(methods)}, and not by {binding.method}"


def _with_users_kernel(launch: Launch, binding: Binding, kernel: Kernel[..., None]) -> Launch:
    """The launch with a plugin's kernel, which takes by name any of its arguments and of the binding's settings."""
    function, settings = inspect.unwrap(kernel), launch.choice.candidates if launch.choice else []
    own_settings = {name for each in settings if each.method == binding.method for name in each.config}
    extras = {name: value for name, value in binding.config.items() if name not in own_settings}
    if derived := sorted(extras.keys() & launch.arguments.keys()):
        raise misfit(binding, f"config cannot set {derived[0]}, which Tilework works out; change it in the kernel")
    chosen = launch.choice.config if launch.choice else {}
    given = {name: chosen.get(name, value) for name, value in binding.config.items()} | dict(launch.arguments)
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in given:
            arguments[name] = _as_users(given[name], function.__globals__, binding)
        elif parameter.default is parameter.empty:
            raise misfit(binding, f"its kernel takes {name!r}, but {launch.name} gets only {', '.join(given)}")
        else:
            arguments[name] = parameter.default
        if not is_hashable(arguments[name]):  # equal launches share their code
            raise misfit(binding, f"its kernel's {name!r} must be immutable, as a tuple or a frozen dataclass is")
    if "out" in launch.arguments and "out" not in arguments:
        raise misfit(binding, "its kernel must take 'out', and store its result there")
    grid = launch.grid
    if launch.name in binding.grids:
        try:
            grid = custom_operators.checked_grid(
                binding.grids[launch.name]({k: _shape_only(x) for k, x in given.items()})
            )
        except Exception as error:
            raise_if_out_of_memory(error)
            reason = custom_operators.explain(error, function.__code__.co_filename)
            raise misfit(binding, f"its grid failed: {reason}") from error
    return replace(launch, kernel=kernel, arguments=arguments, grid=grid, is_replaced=True)


def _as_users(value: Any, names: Mapping[str, Any], binding: Binding) -> Any:
    """Rebuild a library record as the plugin's class of that name, so that an edit to the class takes effect."""
    own = names.get(type(value).__name__)
    if not type(value).__module__.startswith("tilework.kernels.") or not isinstance(own, type):
        return value
    parameters = inspect.signature(own).parameters
    fields = list(inspect.signature(type(value)).parameters)
    try:
        return own(**{name: getattr(value, name) for name in fields if name in parameters})
    except Exception as error:
        raise_if_out_of_memory(error)
        raise misfit(binding, f"its class {own.__name__} cannot be made from {', '.join(fields)}: {error}") from None


def _shape_only(argument: Any) -> Any:
    """Reduce an argument to what a grid function may see of it, which for an array is its `shape` and `dtype`."""
    array = argument.destination if isinstance(argument, Output) else argument
    if isinstance(array, Expr):
        return types.SimpleNamespace(shape=array.shape, dtype=array.dtype)
    return sequence_like(argument, list(map(_shape_only, argument))) if isinstance(argument, tuple) else argument


def misfit(binding: Binding, reason: str) -> InputError:
    """Make the error for a binding that cannot be followed."""
    return InputError(f"the plugin does not fit the node {binding.node!r}: {reason}")
