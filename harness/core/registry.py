"""The names of models, attacks, threats and certifiers.

Entries are imported on use, so listing them needs no torch. A name with a star stands for many:
`timm:*` for a library's models, and `*.pt2` for the files of a format. A plugin that takes a
built-in name shadows the built-in entry, but two plugins that take one name clash.
"""

import ast
import dataclasses
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, overload

from harness.core.errors import InputError, suggest
from harness.core.options import typed_option

Factory = TypeVar("Factory", bound=Callable[..., Any])
_STARRED = re.compile(r"\*\..+|.+:\*")


def canonical_name(name: str) -> str:
    """Return the spelling under which `KCN_GP`, `kcn-gp` and `kcngp` are one name."""
    return re.sub(r"[-_\s]", "", name).casefold()


def without_options(name: str) -> str:
    """Return `pgd` for `pgd:steps=5`, and `art:DeepFool` for `art:DeepFool,max_iter=5`."""
    return re.sub(r"[:,][^:,=]*=.*", "", name)


def plugin_name(module: str) -> str:
    """Return the name by which the user knows a plugin's module, which for a file is the file's."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    # A file is run without a loader, under a module name that holds a hash of its path.
    return Path(spec.origin).name if spec and spec.origin and not spec.loader else module


@dataclass(frozen=True)
class Entry:
    name: str
    source: Callable[..., Any] | str
    """The factory, or its address as "module:attribute"."""
    summary: str
    is_built_in: bool = False
    clashing_modules: list[str] = field(default_factory=list)
    """The modules of other plugins that took the same name, which makes it unusable."""

    @property
    def module(self) -> str:
        if isinstance(self.source, str):
            return self.source.partition(":")[0]
        return getattr(self.source, "__module__", "")

    @property
    def is_file_format(self) -> bool:
        return self.name.startswith("*.")

    def load(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.source) if isinstance(self.source, str) else self.source


class Choice:
    """An entry with the options of `NAME:key=value,key=value`.

    Attributes:
        texts: Each option as it was written.
        options: Each option as a Python literal, and after `apply_types` as its declared type.
        matched: What the star of the entry's name stands for, if it has one.
    """

    def __init__(self, entry: Entry, texts: dict[str, str], matched: str | None) -> None:
        self.entry = entry
        self.texts = texts
        self.matched = matched
        self.options = {key: _parse_literal(text) for key, text in texts.items()}
        self._spellings = {key: str(value) for key, value in self.options.items()}

    @property
    def name(self) -> str:
        """The name with its options in a standard form. Cached weights are stored under it."""
        options = ",".join(f"{key}={text}" for key, text in sorted(self._spellings.items()))
        if self.matched is not None:
            name = self.entry.name.replace("*", self.matched)
            return f"{name},{options}" if options else name
        return f"{self.entry.name}:{options}" if options else self.entry.name

    def apply_types(self, factory: Callable[..., Any]) -> None:
        """Give each option the type that the factory declares, or refuse it."""
        for key, text in self.texts.items():
            literal = _parse_literal(text)
            try:
                value = typed_option(factory, key, literal, text)
            except ValueError as wanted:
                raise InputError(
                    f"The option {key} of '{self.entry.name}' cannot be '{text}'. Give {wanted}."
                ) from None
            self.options[key] = value
            # A new spelling would miss the cached weights, so the spelling changes only where the
            # type changes the meaning. For example, "no" is true until it is read as a bool.
            if isinstance(value, str) or (literal and not value):
                self._spellings[key] = str(value)


class Registry:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._built_ins: dict[str, Entry] = {}
        self._entries: dict[str, Entry] = {}
        self._clashes: list[str] | None = None
        self._allows_shadowing = True

    @property
    def entries(self) -> dict[str, Entry]:
        """The entry that each canonical name now stands for."""
        return dict(self._entries) if self._allows_shadowing else self._entries | self._built_ins

    @property
    def shadowing(self) -> list[Entry]:
        """The entries of plugins that have taken a built-in name."""
        entries = self.entries
        return [entries[key] for key in self._built_ins if not entries[key].is_built_in]

    def add_built_ins(self, package: str, table: Mapping[str, tuple[str, str]]) -> None:
        """Register the harness's own names, each with "module:attribute" and a summary."""
        for name, (source, summary) in table.items():
            entry = Entry(name, f"{package}.{source}", summary, is_built_in=True)
            self._built_ins[canonical_name(name)] = entry
        self._entries = self._built_ins | self._entries

    @overload
    def register(
        self, name: str, *, summary: str = "", replace: bool = False
    ) -> Callable[[Factory], Factory]: ...

    @overload
    def register(
        self,
        name: str,
        source: Callable[..., Any] | str,
        *,
        summary: str = "",
        replace: bool = False,
    ) -> None: ...

    def register(
        self,
        name: str,
        source: Callable[..., Any] | str | None = None,
        *,
        summary: str = "",
        replace: bool = False,
    ) -> Callable[[Factory], Factory] | None:
        """Give a name to a class or a function.

        Args:
            name: The name for the command line. If a built-in has this name, yours is used in its
                place, and every run says so.
            source: The class or function, or its address as "module:attribute". Without it, this
                method returns a decorator.
            summary: The line that `list` shows. The default is the first line of the docstring.
            replace: Replace an earlier plugin of this name, as when a notebook cell is run again.
        """
        if not isinstance(name, str) or not canonical_name(name):
            raise InputError(f'Give the {self.kind} a name: @register_{self.kind}("my-name").')
        if source is None:

            def decorate(factory: Factory) -> Factory:
                self.register(name, factory, summary=summary, replace=replace)
                return factory

            return decorate
        if not summary and not isinstance(source, str):
            summary = (source.__doc__ or "").strip().partition("\n")[0]
        self._add(Entry(name, source, summary), replace=replace)
        return None

    def _add(self, new: Entry, *, replace: bool) -> None:
        key = canonical_name(new.name)
        old = self._entries.get(key)
        # A package may both name a class in its entry points and decorate it.
        is_same = old and isinstance(old.source, str) and old.module == new.module
        if old is None or old.is_built_in or replace or is_same:
            self._entries[key] = new
            return
        message = self._describe_clash(old, new.module)
        if self._clashes is None:
            raise InputError(f"{message} To replace it, pass replace=True.")
        self._clashes.append(message)
        self._entries[key] = dataclasses.replace(
            old, clashing_modules=[*old.clashing_modules, new.module]
        )

    def forget(self, module: str) -> None:
        """Undo every registration of a plugin's module."""
        kept = {
            key: dataclasses.replace(
                entry, clashing_modules=[m for m in entry.clashing_modules if m != module]
            )
            for key, entry in self._entries.items()
            if entry.module != module
        }
        self._entries = self._built_ins | kept

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """Restore the registry to its present state when the block ends."""
        saved = dict(self._entries)
        try:
            yield
        finally:
            self._entries = saved

    @contextmanager
    def unshadowed(self) -> Iterator[None]:
        """Make every built-in name stand for the built-in entry within the block."""
        before = self._allows_shadowing
        self._allows_shadowing = False
        try:
            yield
        finally:
            self._allows_shadowing = before

    @contextmanager
    def collecting(self, clashes: list[str]) -> Iterator[None]:
        """Add clashes to this list in place of raising, so a plugin's other names still load."""
        self._clashes = clashes
        try:
            yield
        finally:
            self._clashes = None

    def knows(self, text: str) -> bool:
        return self._find(text) is not None

    def choose(self, text: str) -> Choice:
        """Return the entry and the options that a text such as `pgd:steps=5` asks for."""
        found = self._find(text)
        if found is None:
            raise InputError(f"Unknown {self.kind} '{text}'. {self._advice(text)}")
        entry, options, matched = found
        if entry.clashing_modules:
            raise InputError(self._describe_clash(entry, entry.clashing_modules[0]))
        texts = dict(_split_option(item, text) for item in options.split(",") if item)
        return Choice(entry, texts, matched)

    def _find(self, text: str) -> tuple[Entry, str, str | None] | None:
        """Return the entry, the text of the options, and what the entry's star stands for."""
        entries = self.entries
        plain = {key: entry for key, entry in entries.items() if not _STARRED.fullmatch(key)}
        if entry := plain.get(canonical_name(text)):
            return entry, "", None
        name, _, options = text.rpartition(":")
        if entry := plain.get(canonical_name(name)):
            return entry, options, None
        prefix, _, rest = text.partition(":")
        identifier, _, options = rest.partition(",")
        if identifier and (entry := entries.get(canonical_name(f"{prefix}:*"))):
            return entry, options, identifier
        # Plugins come first, so that their `*.int8.onnx` is not hidden by the built-in `*.onnx`.
        for entry in sorted(entries.values(), key=lambda entry: entry.is_built_in):
            if entry.is_file_format and text.casefold().endswith(entry.name[1:].casefold()):
                return entry, "", text
        return None

    def _advice(self, unknown: str) -> str:
        name, comma, options = unknown.partition(",")
        if comma and canonical_name(name) in self.entries:
            return f"Its options follow a colon: {name}:{options}."
        if canonical_name(f"{unknown}:*") in self.entries:
            return f"Say which, as in {unknown}:NAME."
        return suggest(unknown, [entry.name for entry in self.entries.values()])

    def _describe_clash(self, entry: Entry, module: str) -> str:
        return (
            f"The {self.kind} name '{entry.name}' is registered twice, by "
            f"{plugin_name(entry.module)} and by {plugin_name(module)}. Rename one."
        )


def _split_option(item: str, text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in item.partition("="))
    if not equals:
        raise InputError(f"'{item}' in '{text}' is no option. Write NAME:key=value,key=value.")
    return key, value


def _parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


MODELS = Registry("model")
ATTACKS = Registry("attack")
THREATS = Registry("threat")
CERTIFIERS = Registry("method of --certify")
register_model = MODELS.register
register_attack = ATTACKS.register
register_threat = THREATS.register


def require_options(choice: Choice, factory: Callable[..., Any], *arguments: object) -> None:
    """Refuse options that the factory does not take, and give the others their declared types.

    `arguments` stand for the positional arguments that the factory will be called with.
    """
    try:
        inspect.signature(factory).bind(*arguments, **choice.options)
    except TypeError as error:
        names = list(inspect.signature(factory).parameters)[len(arguments) :]
        fix = f"Its options are: {', '.join(names) or 'none'}."
        if choice.matched is not None and not choice.options:
            fix = "The factory of a name with a star must also take what the star stands for."
        elif arguments and not choice.options:
            fix = "A model's factory takes one argument, the DatasetInfo."
        raise InputError(f"Cannot build '{choice.name}': {error}. {fix}") from error
    choice.apply_types(factory)
