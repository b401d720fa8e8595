"""What a schema field can declare in `Annotated[...]`, besides the constraints of `msgspec.Meta`."""

from collections.abc import Callable, Collection
from typing import NamedTuple


class AddressParser(NamedTuple):
    """Converts the text with `parse`, whose ValueError must not quote it. `example` follows "Write"."""

    parse: Callable[[str], object]
    example: str


class Choices(NamedTuple):
    """The allowed values, where a `Literal` would duplicate a registry."""

    options: Collection[str]


class Unit(NamedTuple):
    """An optional suffix of a number, such as "s"."""

    suffix: str


class Shorthand(NamedTuple):
    """A scalar in place of the mapping sets the field `field_name`."""

    field_name: str


class InvalidMessage(NamedTuple):
    """Replaces the default error message for a value that violates a `msgspec.Meta` constraint."""

    text: str


class MissingMessage(NamedTuple):
    """Replaces the default error message for a required field that is absent."""

    text: str


class Derived(NamedTuple):
    """The router computes the field, and the file cannot set it."""
