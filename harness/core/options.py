"""The options of a model or an attack, read as the types that its factory declares."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_TRUTH = {"true": True, "yes": True, "on": True, "y": True, "t": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "n": False, "f": False, "0": False}
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", NoneType: "None"}


def typed_option(factory: Callable[..., Any], key: str, value: Any, text: str) -> Any:
    """The option as its type. `value` is `text` read as a Python literal, or else the text.

    Raises:
        ValueError: It is not of that type. The message says what is wanted.
    """
    kinds = _declared_types(factory, key)
    if bool in kinds and isinstance(value, str):
        value = _TRUTH.get(value.lower(), value)
    if any(type(value) is kind for kind in kinds):
        return value
    # Text comes last, because anything can be read as text.
    for kind in sorted(kinds, key=lambda kind: kind is str):
        with suppress(ValueError, TypeError, ArithmeticError):
            return _read_as(kind, value, text)
    raise ValueError(" or ".join(map(_wanted, kinds)))


def _read_as(kind: Any, value: Any, text: str) -> Any:
    word = str(value).lower()
    if get_origin(kind) is Literal:
        allowed = get_args(kind)
        return allowed[allowed.index(value if value in allowed else text)]
    if kind is NoneType and word in ("none", "null"):
        return None
    if kind is bool and word in _TRUTH:
        return _TRUTH[word]
    if kind is int and Fraction(word).denominator == 1:
        return int(Fraction(word))
    if kind is float:
        if type(value) is int:
            return value
        return float(word) if word.lstrip("+-") in ("inf", "infinity") else float(Fraction(word))
    if kind is str:
        return None if value is None else text
    if kind in _WANTED:
        raise ValueError
    return _TRUTH[word] if word in ("true", "false") else value


def _wanted(kind: Any) -> str:
    return _WANTED.get(kind) or " or ".join(map(str, get_args(kind)))


def _declared_types(factory: Callable[..., Any], key: str) -> tuple[Any, ...]:
    # A class may hand its **options on to a base class.
    for owner in getattr(factory, "__mro__", [factory]):
        with suppress(KeyError, ValueError):
            parameter = inspect.signature(owner).parameters[key]
            annotation = _annotation(parameter, owner)
            if annotation is Any:
                return _types_like(parameter.default)
            is_union = get_origin(annotation) in (Union, UnionType)
            kinds = get_args(annotation) if is_union else (annotation,)
            return kinds if parameter.default is not None else (*dict.fromkeys([*kinds, NoneType]),)
    return (Any,)


def _annotation(parameter: inspect.Parameter, owner: object) -> Any:
    """One at a time, because another argument's may name what only a type checker imports."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"option": parameter.annotation})
    try:
        return get_type_hints(holder, getattr(inspect.getmodule(owner), "__dict__", {}))["option"]
    except Exception:
        return Any


def _types_like(default: object) -> tuple[Any, ...]:
    """A default says less than an annotation: `scale=1` may take 0.5, and `size="auto"` 32."""
    if isinstance(default, bool):
        return (bool, NoneType)
    if isinstance(default, int | float):
        return (float, NoneType)
    return (str, Any) if isinstance(default, str) else (Any,)
