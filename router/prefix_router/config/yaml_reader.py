"""Parses YAML into values that keep their line number, and expands environment variables.

A scalar stays text unless the schema declares a number or a boolean, so `name: no` and `api_key: 0123` are
read as written. No error message quotes a value, since any value may be an API key pasted on the wrong line.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches

import yaml

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_UNBRACED_VARIABLE = re.compile(r"\$[A-Z][A-Z0-9_]*")
_NO_BREAK_SPACE_MESSAGE = "there is a no-break space here. Replace it with an ASCII space."
_SYNTAX_HINTS = {  # By a pattern that matches the source line.
    r"^\s*\t|:\t|\t\s*$": "Use spaces, not tabs.",
    r"[\[{,:]\s*\$\{": 'Put quotes around a variable, as in "${NAME}".',
    "^```": "Remove the Markdown code fence (the lines of backticks).",
}
_DEFAULT_SYNTAX_HINT = "Check the indentation, colons, quotes and brackets here and on the line above."


class ConfigError(Exception):
    """An invalid configuration. The message is one line that gives the location and the fix."""


@dataclass(frozen=True)
class YamlValue:
    node: yaml.Node
    label: str  # Names the value in error messages.

    @property
    def line(self) -> int:
        return self.node.start_mark.line + 1

    @property
    def is_null(self) -> bool:
        return self.node.tag == "tag:yaml.org,2002:null"

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode)

    def create_error(self, message: str) -> ConfigError:
        return ConfigError(f"line {self.line}: {message}")

    def read_text(self) -> str:
        """Returns the scalar with variables expanded and whitespace stripped. It is never empty."""
        if not self.is_scalar:
            raise self.create_error(
                f"{self.label} takes a single value. Quote it if it has brackets or ': '."
            )
        source: str = self.node.value
        if _UNBRACED_VARIABLE.fullmatch(source) or "${" in _VARIABLE.sub("", source):
            raise self.create_error(f'{self.label} has a malformed variable. Write it as "${{NAME}}".')
        text = _VARIABLE.sub(self._expand_variable, source).strip()
        if self.is_null or not text:
            raise self.create_error(f"{self.label} is empty. Give it a value, or remove it.")
        return text

    def read_boolean(self) -> bool:
        boolean = BOOLEANS.get(self.read_text().lower())
        if boolean is None:
            raise self.create_error(f"{self.label} must be true or false.")
        return boolean

    def read_choice(self, options: Collection[str]) -> str:
        """Ignores case, and accepts a hyphen for an underscore."""
        choice = self.read_text().lower().replace("-", "_")
        if choice not in options:
            raise self.create_error(f"unknown {self.label}{_format_suggestion(choice, options)}")
        return choice

    def list_items(self) -> list[YamlValue]:
        """A value that is not a sequence counts as a sequence of one item."""
        if isinstance(self.node, yaml.SequenceNode):
            return [YamlValue(item, self.label) for item in self.node.value]
        return [self]

    def read_entries(self) -> dict[str, tuple[YamlValue, YamlValue]]:
        """Returns a mapping's (key, value) pairs by the key's text, with merge keys (`<<`) resolved."""
        if not isinstance(self.node, yaml.MappingNode):
            raise self.create_error(
                f"{self.label} must be `name: value` lines, with a space after each colon."
            )
        entries: dict[str, tuple[YamlValue, YamlValue]] = {}
        merge_sources: list[YamlValue] = []
        for key_node, value_node in self.node.value:
            key = YamlValue(key_node, f"a name in {self.label}")
            if key_node.tag == "tag:yaml.org,2002:merge":
                merge_sources += YamlValue(value_node, self.label).list_items()
            elif "\xa0" in key_node.value:
                raise key.create_error(_NO_BREAK_SPACE_MESSAGE)
            elif (name := key.read_text()) in entries:
                first_key, _ = entries[name]
                raise key.create_error(f"this was already set on line {first_key.line}. Keep one of the two.")
            else:
                entries[name] = key, YamlValue(value_node, name)
        for source in merge_sources:
            entries = source.read_entries() | entries
        return entries

    def read_fields(self, field_names: Collection[str]) -> dict[str, YamlValue]:
        """Returns a mapping's values by key. A key that is not in `field_names` is an error."""
        entries = self.read_entries()
        for name, (key, _) in entries.items():
            if name not in field_names:
                raise key.create_error(f"unknown setting{_format_suggestion(name, field_names)}")
        return {name: value for name, (_, value) in entries.items()}

    def _expand_variable(self, variable: re.Match[str]) -> str:
        name, default = variable.groups()
        text = os.environ.get(name) or default
        if text is None:
            raise self.create_error(
                f"the environment variable {name} is unset or empty. Set it for the router."
            )
        return text


class _YamlLoader(yaml.SafeLoader):
    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        try:
            token: yaml.ScalarToken = super().scan_flow_scalar(style)
        except ValueError, OverflowError:  # PyYAML does not check that a \U escape is a valid code point.
            raise ConfigError(
                f"line {self.line + 1}: a backslash in double quotes begins an escape. Use single quotes."
            ) from None
        return token


def read_document(content: bytes) -> YamlValue:
    """Returns the root of the only non-empty document in `content`."""
    try:
        nodes = list(yaml.compose_all(content, _YamlLoader))
    except yaml.MarkedYAMLError as error:
        raise _convert_syntax_error(error, content) from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"line {line}: this is not plain UTF-8 text. Save the file as UTF-8.") from None
    documents = [value for node in nodes if not (value := YamlValue(node, "the file")).is_null]
    if not documents:
        raise ConfigError("line 1: the file is empty. Add a line such as `replicas: [127.0.0.1:8001]`.")
    if len(documents) > 1:
        raise documents[1].create_error("a second document begins here. Remove the `---` above it.")
    return documents[0]


def _convert_syntax_error(error: yaml.MarkedYAMLError, content: bytes) -> ConfigError:
    # PyYAML scans a no-break space as part of a scalar, and fails at a later position.
    if no_break_space := re.search(rb"(?m)^[^#\n]*\xc2\xa0", content):
        line = content.count(b"\n", 0, no_break_space.end()) + 1
        return ConfigError(f"line {line}: {_NO_BREAK_SPACE_MESSAGE}")
    mark, context_mark = error.problem_mark, error.context_mark
    assert mark is not None
    # PyYAML parses an API key that starts with * or ! as an alias or a tag, and quotes it in `problem`.
    problem = re.sub(r"(alias|handle) ['\"].*", r"\1", error.problem or "")
    if context_mark and context_mark.line != mark.line and "block" not in (error.context or ""):
        mark = context_mark  # An unclosed quote or bracket is detected on a later line than it opens on.
    source_line = (mark.get_snippet(indent=0, max_length=1000) or "").partition("\n")[0]
    hints = (hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, source_line))
    return ConfigError(
        f"line {mark.line + 1}: not valid YAML ({problem}). {next(hints, _DEFAULT_SYNTAX_HINT)}"
    )


def _format_suggestion(text: str, options: Collection[str]) -> str:
    """Returns the end of an "unknown ..." message. It quotes `text` only if that resembles an identifier."""
    matches = get_close_matches(text.partition(":")[0].lower(), options, n=1)
    if matches and ":" in text:
        return f". Put a space after the colon of `{matches[0]}`."
    is_identifier = re.fullmatch(r"[A-Za-z_ -]{1,20}" if matches else r"[a-z_]{1,20}", text)
    quoted = f" `{text}`" if is_identifier else ""
    if matches:
        return f"{quoted}. Did you mean `{matches[0]}`?"
    return f"{quoted}. Use one of: {', '.join(options)}."
