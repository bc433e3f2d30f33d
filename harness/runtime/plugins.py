"""Imports plugins. A plugin that fails does not stop the others."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

from harness.core.code_hash import IMPORTED_WITH, is_user_module
from harness.core.errors import InputError, describe
from harness.core.registry import ATTACKS, MODELS, THREATS, plugin_name
from harness.core.storage import digest
from harness.runtime.crashes import catch_crash

_REGISTRIES = (MODELS, ATTACKS, THREATS)
_loaded_entry_points: set[tuple[str, str]] = set()


def load_plugins(plugins: Sequence[str]) -> list[str]:
    """Register installed packages' names, import these plugins, and return what went wrong."""
    problems: list[str] = []
    with MODELS.collecting(problems), ATTACKS.collecting(problems), THREATS.collecting(problems):
        for plugin in [*_register_entry_points(), *plugins]:
            path = Path(plugin).expanduser()
            is_file = plugin.lower().endswith(".py") or path.is_file()
            if is_file and not path.is_file():
                raise InputError(f"The plugin {plugin} does not exist. Check the path.")
            load = partial(_import_file, path) if is_file else partial(_import_module, plugin)
            try:
                catch_crash(("plugin", plugin), load)
            except Exception as error:
                if isinstance(error, ModuleNotFoundError) and error.name == plugin:
                    raise InputError(
                        f"The plugin '{plugin}' is neither a file nor an installed module. "
                        "Check the name."
                    ) from error
                problems.append(f"The plugin {plugin} failed on import: {describe(error)}")
    return problems


def shadowing_notes() -> Iterator[str]:
    """Yield a note for each built-in name that a plugin has taken."""
    for registry in _REGISTRIES:
        for entry in registry.shadowing:
            scope = ", also where a preset runs it" if registry is ATTACKS else ""
            yield (
                f"The {registry.kind} '{entry.name}' is the one from {plugin_name(entry.module)} "
                f"and not the built-in one{scope}. Rename the plugin's {registry.kind} to use both."
            )


def _register_entry_points() -> list[str]:
    """Register "module:attribute" entry points without importing them, and return bare modules."""
    modules = []
    for registry in _REGISTRIES:
        for point in entry_points(group=f"advharness.{registry.kind}s"):
            if not point.attr:
                modules.append(point.module)
            elif (point.name, point.value) not in _loaded_entry_points:
                _loaded_entry_points.add((point.name, point.value))
                package = point.dist.name if point.dist else point.module
                source = f"{point.module}:{point.attr}"
                registry.register(point.name, source, summary=f"From the package {package}")
    return modules


def _import_module(name: str) -> None:
    if "" not in sys.path:  # `python -m harness` adds this folder, but `advharness` does not.
        sys.path.append("")
    importlib.import_module(name)


def _import_file(path: Path) -> None:
    """Run the file afresh, with the user's modules that it imports, so that edits count."""
    path = path.resolve()
    name = f"{path.stem.replace('.', '_')}_{digest(str(path))[:6]}"
    for stale in [name, *IMPORTED_WITH.pop(name, [])]:
        sys.modules.pop(stale, None)
        for registry in _REGISTRIES:
            registry.forget(stale)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_loader(name, loader=None, origin=str(path))
    assert spec is not None
    modules_before = set(sys.modules)
    no_bytecode = sys.dont_write_bytecode
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(path)
    # Bytecode is checked by size and whole seconds, so it can hide a quick edit.
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        sys.path.remove(str(path.parent))
        sys.dont_write_bytecode = no_bytecode
        added = set(sys.modules) - modules_before - {name}
        IMPORTED_WITH[name] = [new for new in added if is_user_module(sys.modules[new])]
