"""Converts between a value of an annotated type and the plain value that a store can hold."""

import dataclasses
import sys
from collections.abc import Collection, Iterable
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, get_args, get_origin

from anyworker.errors import AnyworkerError, SerializationError
from anyworker.runtime import IN_BROWSER

_PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


class Converter:
    """For a value with no annotation, which the queue's codec takes as it is."""

    def dump(self, value: Any, name: str, is_strict: bool) -> Any:
        """Raises `TypeError` if `value` does not fit the annotation, and otherwise `SerializationError`."""
        return value

    def load(self, value: Any, name: str) -> Any:
        """Raises `TypeError`."""
        return value


PLAIN_CONVERTER = Converter()


class _TypedConverter(Converter):
    def __init__(self, annotation: Any) -> None:
        try:
            import pydantic
            import pydantic_core
        except ModuleNotFoundError as error:
            remedy = 'await pyodide.loadPackage("pydantic")' if IN_BROWSER else "pip install pydantic"
            raise AnyworkerError(f"The annotations of tasks and steps need pydantic: {remedy}") from error
        # pydantic would make a one-shot iterator of an Iterable, and has no schema for a Collection.
        self._takes_any_iterable = get_origin(annotation) in (Iterable, Collection)
        if self._takes_any_iterable:
            annotation = list[(get_args(annotation) or (Any,))[0]]  # type: ignore[misc]
        try:
            self._adapter = pydantic.TypeAdapter(annotation)
            self._adapter.rebuild()  # Raises for a name that is not defined.
        except (NameError, pydantic.PydanticUserError) as error:
            raise TypeError(str(error).partition(". ")[0].partition("\n")[0]) from error
        self._annotation = annotation
        self._validation_error = pydantic.ValidationError
        self._to_json_value = pydantic_core.to_jsonable_python

    def dump(self, value: Any, name: str, is_strict: bool) -> Any:
        if type(value) is self._annotation and type(value) in _PLAIN_TYPES:  # The commonest case.
            return value
        value = self._validate(value, name, is_strict and not self._takes_any_iterable)
        try:
            # Unset fields stay unset, unless the round trip shows that one has been changed in place.
            for excludes_unset in (True, False) if _has_static_defaults(value) else (False,):
                plain = self._to_plain(self._dump(value, excludes_unset))
                if _is_equivalent(value, restored := self._validate(plain, name, False)):
                    return plain
        except (RecursionError, TypeError, ValueError) as error:
            raise SerializationError(f"Cannot store {name}: {' '.join(str(error).split()):.300}") from None
        raise SerializationError(
            f"Cannot store {name}: by its annotation, {value!r:.100} would come back as {restored!r:.100}"
        )

    def _dump(self, value: Any, excludes_unset: bool) -> Any:
        dump = partial(
            self._adapter.dump_python, value, round_trip=True, by_alias=False, exclude_unset=excludes_unset
        )
        try:
            return dump(warnings="error")
        except TypeError:  # A set of dataclasses cannot become a set of dicts.
            return dump(mode="json")

    def load(self, value: Any, name: str) -> Any:
        return self._validate(value, name, False)

    def _validate(self, value: Any, name: str, is_strict: bool) -> Any:
        try:
            return self._adapter.validate_python(value, strict=is_strict, by_name=True)
        except self._validation_error as error:
            first = error.errors(include_url=False)[0]
            path = "".join(f"[{part!r}]" for part in first["loc"])
            problem = f"{first['msg']}, not {first['input']!r:.80}"
            raise TypeError(f"{name}{path} does not fit its annotation: {problem}") from None

    def _to_plain(self, value: Any) -> Any:
        """Unlike pydantic's JSON mode, it keeps bytes, which the queue's codec stores."""
        if type(value) in _PLAIN_TYPES:
            return value
        if isinstance(value, dict):
            return {self._to_key(key): self._to_plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [self._to_plain(item) for item in value]
        return self._to_json_value(value)

    def _to_key(self, key: Any) -> Any:
        return key if type(key) is str else next(iter(self._to_json_value({key: None})))


_get_cached_converter = lru_cache(1024)(_TypedConverter)


def get_converter(annotation: Any) -> Converter:
    """Raises `TypeError` for an annotation that pydantic does not support."""
    if annotation is Any or annotation is object or annotation is type(None):
        return PLAIN_CONVERTER
    try:
        hash(annotation)
    except TypeError:  # As with a dict in `Annotated`.
        return _TypedConverter(annotation)
    return _get_cached_converter(annotation)


def get_fields(value: Any) -> dict[str, Any] | None:
    """For an instance of a dataclass or of a pydantic model. None for any other value."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    models = sys.modules.get("pydantic.main")  # There can be no model before it is imported.
    return dict(value) if models and isinstance(value, models.BaseModel) else None


def _has_static_defaults(value: Any) -> bool:
    """Whether each unset field of each model in `value` would get the same default at a later time."""
    if type(value) in _PLAIN_TYPES:
        return True
    if isinstance(value, list | tuple | set | frozenset | dict):
        return all(map(_has_static_defaults, value.values() if isinstance(value, dict) else value))
    for name, field in getattr(type(value), "model_fields", {}).items():
        if name not in value.model_fields_set and field.default_factory not in (None, list, dict, set):
            return False
    return (fields := get_fields(value)) is None or _has_static_defaults(fields)


def _is_equivalent(value: Any, restored: Any) -> bool:
    """Equality, except that a tuple may become a list, and that a dataclass needs no `__eq__`."""
    if value is restored or value == restored:
        return True
    if isinstance(value, list | tuple) and isinstance(restored, list | tuple):
        return len(value) == len(restored) and all(map(_is_equivalent, value, restored))
    if isinstance(value, datetime) and isinstance(restored, datetime):  # `==` is False in a repeated hour.
        return value.isoformat() == restored.isoformat()
    if isinstance(value, dict) and isinstance(restored, dict):
        return value.keys() == restored.keys() and all(
            _is_equivalent(value[key], restored[key]) for key in value
        )
    fields = get_fields(value) if type(value) is type(restored) else None
    return fields is not None and _is_equivalent(fields, get_fields(restored))
