"""A nested setting needs only its annotated field: the decoder derives the validation and the messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import pytest
from msgspec import Meta

from prefix_router.config.annotations import Unit
from prefix_router.config.decoder import decode_document
from prefix_router.config.yaml_reader import ConfigError, read_document


@dataclass
class Limits:
    timeout: Annotated[float, Meta(gt=0), Unit("s")]
    burst: Annotated[int, Meta(gt=0, lt=10)] | None = None


@dataclass
class Schema:
    role: Literal["prefill", "decode"] = "decode"
    limits: Mapping[str, Limits] = field(default_factory=dict)


def decode_yaml(text):
    return decode_document(read_document(text.encode()), Schema, Path())


def test_nested_fields_are_decoded_from_their_annotations():
    decoded = decode_yaml("role: Prefill\nlimits: {a: {timeout: .5s, burst: '3'}}")
    assert decoded == Schema("prefill", {"a": Limits(0.5, 3)})


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("role: prefil", "line 1: unknown role `prefil`. Did you mean `prefill`?"),
        ("limits:\n  a:\n    timeout: 0", "line 3: timeout must be a number greater than 0"),
        ("limits:\n  a:\n    timeout: inf", "line 3: timeout must be a number greater than 0"),
        (
            "limits:\n  a: {burst: 10}",
            "line 2: burst must be a whole number greater than 0 and less than 10.",
        ),
        ("limits:\n  a: {burst: 1}", "line 2: an entry in limits needs `timeout`."),
        ("limits:\n  a: {timeuot: 1}", "line 2: unknown setting `timeuot`. Did you mean `timeout`?"),
    ],
)
def test_default_error_message_has_the_line_number_and_the_constraint(text, expected_message):
    with pytest.raises(ConfigError) as error:
        decode_yaml(text)
    assert str(error.value).startswith(expected_message)
