"""What the router knows of a model's chat template. `template_probes` infers it, and the renderer applies it.

The defaults describe an unknown template: tools come first, reasoning is kept, and options are ignored.
"""

from collections.abc import Mapping
from enum import IntEnum

import msgspec

# An option is a request field that the template can read. Its name is its path in a Chat Completions body.
EFFORT = "reasoning_effort"
DOCUMENTS = "documents"
RESPONSE_FORMAT = "response_format"
TOOL_CHOICE = "tool_choice"
KWARG_PREFIX = "chat_template_kwargs."
ENABLE_THINKING = KWARG_PREFIX + "enable_thinking"

type OptionKey = tuple[str, str | bool | None]  # A name and a value. None stands for any unlisted value.


class Retention(IntEnum):
    """Which assistant messages keep their reasoning in the prompt."""

    NONE = 0
    CURRENT_TURN = 1  # Those after the last user turn.
    ALL = 2


class OptionEffect(msgspec.Struct, frozen=True):
    # How many of the two preamble sections (system text, tools) precede the first token that the option
    # changes. None if it changes no token, or only the end of the prompt.
    position: int | None = None
    label: str | None = None  # Shared by the values that give equal tokens. None: the value is its own label.
    retention: Retention | None = None  # Overrides the template's.
    drops_tools: bool = False


class ChatTemplate(msgspec.Struct, frozen=True):
    renders_tools: bool = True
    has_system_before_tools: bool = False
    keeps_schema_key_order: bool = False
    reasoning_with_tools: Retention = Retention.ALL  # A field, a thinking block or a reasoning item.
    reasoning_without_tools: Retention = Retention.ALL
    inline_reasoning: Retention = Retention.ALL  # Think tags in the content.
    option_effects: Mapping[OptionKey, OptionEffect] | None = None  # None if the template was not probed.

    def describe_rules(self) -> str:
        if self.option_effects is None:
            return "unknown"
        order = "after the system text" if self.has_system_before_tools else "first"
        options = {name for (name, _), effect in self.option_effects.items() if effect.position is not None}
        return (
            f"tools {order if self.renders_tools else 'not rendered'}; "
            f"reasoning retention {self.reasoning_with_tools.name.lower()}; "
            f"options that change the prefix: {', '.join(sorted(options)) or 'none'}"
        )


UNKNOWN_TEMPLATE = ChatTemplate()


class ServedModel(msgspec.Struct, frozen=True):
    canonical_name: str  # Seeds the block hashes. It is equal for the names that share a prefix cache.
    template: ChatTemplate = UNKNOWN_TEMPLATE
    context_tokens: int | None = None


type ServedModels = Mapping[str | None, ServedModel]  # By the `model` of a request. None if it is omitted.
