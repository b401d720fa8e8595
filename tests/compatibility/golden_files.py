"""Reads golden files and compares JSON structures. `generate_golden` documents how the files are produced."""

import json
from pathlib import Path

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")

_JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}


def read_golden(name):
    return json.loads((GOLDEN_DIRECTORY / f"{name}.json").read_text())


def flatten_json(value, path="$"):
    """Yields `(path, value)` for `value` and everything in it. The items of an array share one path."""
    yield path, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten_json(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from flatten_json(item, f"{path}[]")


def infer_schema(*documents):
    """Maps each path in `documents` to its JSON type, which is "null" only if every value there is null."""
    types = {}
    for document in documents:
        for path, value in flatten_json(document):
            types.setdefault(path, set()).add(_JSON_TYPES[type(value)])
    return {path: "|".join(sorted(types[path] - {"null"})) or "null" for path in sorted(types)}


def find_schema_violations(actual, expected):
    """Lists the paths of `expected` that `actual` lacks or has with another type. New paths are allowed."""
    return [
        f"{path}: expected {expected_type}, got {actual.get(path, 'no such field')}"
        for path, expected_type in expected.items()
        if path not in actual or expected_type not in ("null", actual[path])
    ]
