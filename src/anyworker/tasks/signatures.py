"""A function's arguments as a job's data, and its result as a stored value."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import cached_property, partial
from inspect import Parameter
from types import FunctionType, SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints
from weakref import WeakKeyDictionary

from anyworker.promise.promise import Promise
from anyworker.tasks.conversion import PLAIN_CONVERTER, Converter, get_converter

_KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class TypedSignature:
    """Annotations are resolved at first use, as they may name classes that are defined after the function."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        unwrapped = unwrap_function(function)
        self._globals = getattr(unwrapped, "__globals__", {})
        self._locals = {each.__name__: each for each in getattr(unwrapped, "__type_params__", ())}
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            self._signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        else:
            self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._has_only_keywords = all(each.kind in _KEYWORD_KINDS for each in parameters)
        self._positional_names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._required_names = {
            each.name
            for each in parameters
            if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }

    @cached_property
    def _parameter_converters(self) -> dict[str, Converter]:
        parameters = self._signature.parameters.items()
        return {name: self._create_converter(each.annotation, name, each.kind) for name, each in parameters}

    @cached_property
    def result_converter(self) -> Converter:
        return self._create_converter(self._signature.return_annotation, "the result")

    def resolve_annotations(self) -> None:
        """Raises `TypeError` for one that cannot be used."""
        _ = self._parameter_converters, self.result_converter

    def _create_converter(self, annotation: Any, name: str, kind: object = None) -> Converter:
        if annotation is Parameter.empty:
            return PLAIN_CONVERTER
        try:
            holder = SimpleNamespace(__annotations__={"value": annotation})
            resolved = get_type_hints(holder, self._globals, self._locals, include_extras=True)["value"]
            if kind is Parameter.VAR_POSITIONAL:
                resolved = tuple[resolved, ...]  # type: ignore[valid-type]
            elif kind is Parameter.VAR_KEYWORD:
                resolved = dict[str, resolved]  # type: ignore[valid-type]
            elif kind is None and get_origin(resolved) in (Awaitable, Coroutine, Promise):
                resolved = get_args(resolved)[-1]
            return get_converter(resolved)
        except (NameError, TypeError) as error:
            raise TypeError(f"The annotation of {name} in {self._name} cannot be used: {error}") from error

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by parameter name. Defaults are left out, so that those of the worker apply."""
        if self._has_only_keywords:  # `Signature.bind` costs as much as the conversion.
            arguments = dict(zip(self._positional_names, args, strict=False)) | kwargs
            if len(arguments) == len(args) + len(kwargs) and self._fits_names(arguments):
                return arguments
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None

    def _fits_names(self, arguments: dict[str, Any]) -> bool:
        return self._required_names <= arguments.keys() <= self._parameter_converters.keys()

    def dump_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        converters = self._parameter_converters
        return {name: converters[name].dump(value, name, True) for name, value in arguments.items()}

    def load_arguments(self, data: Any) -> tuple[Sequence[Any], dict[str, Any]]:
        """Returns `args` and `kwargs`. Raises `TypeError`."""
        data, converters = {} if data is None else data, self._parameter_converters
        if not isinstance(data, dict):
            raise TypeError(f"it must be an object with the keys {list(converters)}, not {data!r:.80}")
        if not self._fits_names(data):
            problems = [f"{name} is missing" for name in sorted(self._required_names - data.keys())]
            problems += [f"{name!r:.80} is not a parameter" for name in data if name not in converters]
            raise TypeError(", and ".join(problems[:10]))
        arguments = {name: converters[name].load(value, name) for name, value in data.items()}
        if self._has_only_keywords:
            return (), arguments
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments)
        bound.apply_defaults()
        return bound.args, bound.kwargs


def unwrap_function(function: Any) -> Any:
    """The function behind partials, bound methods and decorators."""
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(getattr(function, "__func__", function))


def get_function_name(function: Any) -> str:
    return getattr(unwrap_function(function), "__name__", type(function).__name__)


_result_converters: WeakKeyDictionary[Any, Converter] = WeakKeyDictionary()


def get_result_converter(function: Callable[..., Any]) -> Converter:
    """For a step, whose arguments are not stored."""
    function = unwrap_function(function)
    if not isinstance(function, FunctionType):
        return PLAIN_CONVERTER
    if function not in _result_converters:
        try:
            _result_converters[function] = TypedSignature(function, function.__name__).result_converter
        except TypeError:  # It may be a library's function, whose result is plain all the same.
            _result_converters[function] = PLAIN_CONVERTER
    return _result_converters[function]
