"""Converts YAML values to the types that the schema declares.

msgspec validates one value at a time, not the whole document. Its own errors have no line number, may quote
the value and omit mapping keys from the path, and it ignores unknown fields of a dataclass.
"""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, cast, get_args, get_origin

import msgspec

from prefix_router.config.annotations import (
    AddressParser,
    Choices,
    Derived,
    InvalidMessage,
    MissingMessage,
    Shorthand,
    Unit,
)
from prefix_router.config.yaml_reader import YamlValue

_BOUND_PHRASES = {"ge": "at least", "gt": "greater than", "le": "at most", "lt": "less than"}


@dataclass(frozen=True)
class _TypeInfo:
    """A type annotation with its aliases, `Annotated` and `| None` unwrapped."""

    base: Any  # Such as float, tuple, Literal or a dataclass.
    arguments: tuple[Any, ...]
    metadata: tuple[object, ...]

    def find_metadata[T](self, kind: type[T]) -> T | None:
        return next((item for item in self.metadata if isinstance(item, kind)), None)


def decode_document[T](document: YamlValue, schema: type[T], base_directory: Path) -> T:
    """Builds the dataclass `schema`, or raises ConfigError. Relative paths start from `base_directory`."""
    return cast(T, _decode_value(document, _inspect_type(schema), base_directory))


def _decode_value(value: YamlValue, info: _TypeInfo, base_directory: Path) -> object:
    if parser := info.find_metadata(AddressParser):
        return _decode_address(value, parser)
    if choices := info.find_metadata(Choices):
        return value.read_choice(choices.options)
    if info.base is Literal:
        return value.read_choice(info.arguments)
    if info.base is bool:
        return value.read_boolean()
    if info.base in (int, float):
        return _decode_number(value, info)
    if info.base is str:
        return _check_constraints(value.read_text(), value, info)
    if info.base is Path:
        return _decode_path(value, base_directory)
    if info.base is tuple:
        item_info = _inspect_type(info.arguments[0])
        items = tuple(_decode_value(item, item_info, base_directory) for item in value.list_items())
        return _check_constraints(items, value, info)
    if info.base is Mapping:
        return _check_constraints(_decode_mapping(value, info, base_directory), value, info)
    if is_dataclass(info.base):
        return _decode_dataclass(value, info, base_directory)
    raise TypeError(f"The schema uses the unsupported type {info.base!r}.")


def _decode_dataclass(value: YamlValue, info: _TypeInfo, base_directory: Path) -> object:
    field_types, required_names = _inspect_fields(info.base)
    shorthand = info.find_metadata(Shorthand)
    values = (
        {shorthand.field_name: value} if shorthand and value.is_scalar else value.read_fields(field_types)
    )
    decoded = {name: _decode_value(item, field_types[name], base_directory) for name, item in values.items()}
    for name in required_names:
        if name not in decoded:
            message = field_types[name].find_metadata(MissingMessage)
            raise value.create_error(message.text if message else f"{value.label} needs `{name}`. Add it.")
    return info.base(**decoded)


def _decode_mapping(value: YamlValue, info: _TypeInfo, base_directory: Path) -> dict[object, object]:
    key_info, item_info = map(_inspect_type, info.arguments)
    label = f"an entry in {value.label}"  # The user chose the key, so no message may quote it.
    return {
        _decode_value(key, key_info, base_directory): _decode_value(
            YamlValue(item.node, label), item_info, base_directory
        )
        for key, item in value.read_entries().values()
    }


def _decode_address(value: YamlValue, parser: AddressParser) -> object:
    try:
        return parser.parse(value.read_text())
    except ValueError as error:
        raise value.create_error(f"bad address in {value.label}: {error}. Write {parser.example}.") from None


def _decode_path(value: YamlValue, base_directory: Path) -> Path:
    if re.search("[\0\n]", text := value.read_text()):
        raise value.create_error(f"{value.label} takes a path, on one line.")
    return base_directory / os.path.expanduser(text)


def _decode_number(value: YamlValue, info: _TypeInfo) -> object:
    unit = info.find_metadata(Unit)
    text = value.read_text().removesuffix(unit.suffix if unit else "")
    try:
        # YAML has floats that JSON lacks, such as .5. An int is strict: 010 is octal to other YAML tools.
        number = float(text) if info.base is float else msgspec.json.decode(text, type=int)
        if math.isfinite(number):
            return _check_constraints(number, value, info)
    except ValueError, OverflowError:
        pass
    raise value.create_error(_describe_violation(value.label, info))


def _check_constraints(decoded: object, value: YamlValue, info: _TypeInfo) -> object:
    """Returns `decoded` if it satisfies the field's `msgspec.Meta`."""
    if constraints := info.find_metadata(msgspec.Meta):
        try:
            msgspec.convert(decoded, Annotated[info.base, constraints])
        except msgspec.ValidationError:
            raise value.create_error(_describe_violation(value.label, info)) from None
    return decoded


def _describe_violation(label: str, info: _TypeInfo) -> str:
    if message := info.find_metadata(InvalidMessage):
        return message.text
    if info.base not in (int, float):
        return f"{label} has an invalid length or format. See docs/configuration.md."
    constraints = info.find_metadata(msgspec.Meta) or msgspec.Meta()
    if constraints.ge is not None and constraints.le is not None:
        bounds = f" from {constraints.ge:g} to {constraints.le:g}"
    else:
        bounds = " and".join(
            f" {phrase} {bound:g}"
            for name, phrase in _BOUND_PHRASES.items()
            if (bound := getattr(constraints, name)) is not None
        )
    if info.base is int:
        return f"{label} must be a whole number{bounds}."
    return f"{label} must be a number{bounds}, such as 2 or 1.5."


@cache
def _inspect_fields(schema: Any) -> tuple[dict[str, _TypeInfo], list[str]]:
    """Returns the types of the fields that the file can set, and the names of the required fields."""
    field_types = {field.name: _inspect_type(field.type) for field in fields(schema)}
    return (
        {name: info for name, info in field_types.items() if info.find_metadata(Derived) is None},
        [field.name for field in fields(schema) if field.default is field.default_factory is MISSING],
    )


def _inspect_type(annotation: Any, metadata: tuple[object, ...] = ()) -> _TypeInfo:
    if isinstance(annotation, TypeAliasType):
        return _inspect_type(annotation.__value__, metadata)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _inspect_type(arguments[0], metadata + arguments[1:])
    if origin is UnionType:
        (member,) = (argument for argument in arguments if argument is not NoneType)
        return _inspect_type(member, metadata)
    return _TypeInfo(origin or annotation, arguments, metadata)
