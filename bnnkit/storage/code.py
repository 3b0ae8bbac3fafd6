"""What a function or a class does, as plain values that line numbers and comments do not change."""

import dataclasses
import dis
import functools
import hashlib
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_KNOWN_BY_RELEASE = ("numpy", "pandas", "pyro", "torch")
# Digests name our own things as the first release did, so that stored ones outlive a new
# release, a moved file and a new option.
FIRST_RELEASE = "0.1.0"
_FIRST_MODULES = {
    "priors.base": "Prior",
    "priors.independent": "Gaussian Laplace StudentT",
    "priors.matern": "Matern",
    "priors.hierarchical": "Hierarchical",
    "likelihoods.classification": "Categorical Bernoulli",
    "likelihoods.regression": "Gaussian Heteroscedastic Scaling",
    "data.sources": "LazyRows",
    "model.lifting": "lift",
    "posterior.samples": "Samples",
    "mcmc.sampler": "sgmcmc",
    "variational.fitting": "svi",
    "guides.builders": "mean_field low_rank rank1",
    "baselines.training": "train",
    "baselines.swag_run": "swag",
    "baselines.dropout": "mc_dropout",
}
_FIRST_NAMES = {
    f"{module.partition('.')[0]}.{name}": f"{module}.{name}"
    for module, names in _FIRST_MODULES.items()
    for name in names.split()
} | {"laplace.laplace": "guides.gauss_newton.fit.laplace"}
_FIRST_OPTIONS = (
    *("std", "gain", "center", "df", "scale", "nu", "lengthscale", "kernel", "log_gain_std"),
    *("outputs", "standardize", "mean", "explore", "draws", "burn_in", "collate", "workers"),
)
_IMMUTABLE_TYPE = 1 << 8  # in __flags__
# Python's own bookkeeping in a class. Some of it appears only once an instance has been copied.
_BOOKKEEPING = frozenset(
    {
        *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"),
        *("__annotations__", "__annotate_func__", "__annotations_cache__", "_abc_impl"),
        *("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"),
    }
)


def is_installed(module: ModuleType | None) -> bool:
    """Whether this is Python's, an installed package's or ours. All else is the user's own code."""
    if module is None or module.__name__ in ("__main__", "__mp_main__"):
        return False
    package = module.__name__.partition(".")[0]
    top = vars(sys.modules.get(package, module))
    place = top.get("__file__") or next(iter(top.get("__path__", ())), None)
    return package in ("bnnkit", *sys.builtin_module_names) or _in_library(place)


def installed_name(value: Any) -> str | None:
    """The name and release of a function, class or module that a package defines at its top."""
    is_module = isinstance(value, ModuleType)
    module = value if is_module else sys.modules.get(getattr(value, "__module__", None) or "")
    if module is None or not is_installed(module):
        return None
    name = "" if is_module else value.__qualname__
    found = functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), module)
    is_compiled = isinstance(value, type) and value.__flags__ & _IMMUTABLE_TYPE
    if name and found is not value and not is_compiled:
        return None  # made at run time, perhaps around the user's code
    package = module.__name__.partition(".")[0]
    if package == "bnnkit":
        name = ".".join([*module.__name__.split(".")[1:2], name])
        return f"bnnkit.{_FIRST_NAMES.get(name, name)} {FIRST_RELEASE}"
    release = str(getattr(sys.modules.get(package), "__version__", "")).partition("+")[0]
    if package not in (*_KNOWN_BY_RELEASE, *sys.stdlib_module_names):
        release += hashlib.sha256(source_of(module)).hexdigest()  # It may be the user's own.
    return f"{module.__name__}.{name} {release}"


def unused_options(value: Any) -> list[str]:
    """The fields that our classes have gained since the first release, if at their defaults."""
    ours = next((k for k in type(value).__mro__ if k.__module__.startswith("bnnkit.")), object)
    return [
        field.name
        for field in (dataclasses.fields(ours) if dataclasses.is_dataclass(ours) else ())
        if field.name not in _FIRST_OPTIONS
        and repr(getattr(value, field.name, None)) == repr(field.default)
    ]


def class_parts(cls: type) -> list[Any]:
    members = {name: value for name, value in vars(cls).items() if name not in _BOOKKEEPING}
    return [cls.__name__, cls.__bases__, dict(sorted(members.items()))]


def code_parts(code: CodeType) -> list[Any]:
    arguments = inspect.getargs(code)
    steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    return [tuple(arguments), steps, code.co_exceptiontable]


def function_parts(function: FunctionType) -> list[Any]:
    """Its code, and every value that it can reach by name."""
    code, scope = function.__code__, function.__globals__
    reached = dict(vars(function))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            reached[name] = cell.cell_contents
    if not _in_library(code.co_filename) and not is_installed(sys.modules.get(_home(function))):
        steps = list(_steps(code))
        used = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        reached |= {name: scope[name] for name in used if name in scope}
        reached |= dict(_imports(steps, scope.get("__package__")))
        attributes = {step.argval for step in steps if isinstance(step.argval, str)}
        reached = {name: _used_of(value, attributes) for name, value in reached.items()}
    return [code, function.__defaults__, function.__kwdefaults__, reached]


def source_of(module: ModuleType) -> bytes:
    file = vars(module).get("__file__")
    return Path(file).read_bytes() if file and Path(file).is_file() else b""


def _home(function: FunctionType) -> str:
    return function.__globals__.get("__name__", "")  # `wraps` overwrites __module__


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from _steps(step.argval)


def _imports(steps: list[dis.Instruction], package: str | None) -> Iterator[tuple[str, Any]]:
    """The user's modules that a function imports as it runs."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                top = name.partition(".")[0]
                spec = None if top in sys.modules else importlib.util.find_spec(top)
                is_library = is_installed(sys.modules.get(top)) or top in sys.stdlib_module_names
                if not (is_library or (spec and _in_library(spec.origin))):
                    yield f"import {name}", importlib.import_module(name)


def _used_of(value: Any, attributes: set[str], path: tuple[ModuleType, ...] = ()) -> Any:
    """A module of the user's counts by the members that the function names."""
    if not isinstance(value, ModuleType) or is_installed(value):
        return value
    names = [] if value in path else sorted(attributes & vars(value).keys())
    used = {name: _used_of(vars(value)[name], attributes, (*path, value)) for name in names}
    return used or value


@functools.cache
def _in_library(file: str | None) -> bool:
    if not file or file.startswith("<"):
        return False
    path = Path(file).resolve()
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return "site-packages" in path.parts or any(
        path.is_relative_to(Path(folder).resolve()) for folder in folders if Path(folder).name
    )
