"""Works out from the servers' model lists which names are one model, and which template each name uses.

The result does not depend on the order of the servers, so every router computes the same one.
"""

from collections.abc import Iterable, Mapping

from prefix_router.protocol.chat_template import UNKNOWN_TEMPLATE, ChatTemplate, ServedModel, ServedModels
from prefix_router.protocol.model_list import Models, get_context_tokens


def fingerprint_models(models: Models | None) -> str:
    """Covers the fields that `build_served_models` reads. Others, such as `created`, change on every poll."""
    return repr([tuple(map(model.get, ("id", "root", "parent", "max_model_len"))) for model in models or ()])


def build_served_models(model_lists: Iterable[Models], templates: Mapping[str, ChatTemplate]) -> ServedModels:
    """`templates` is keyed by the first name in a server's list, which is its aliases' canonical name."""
    served: dict[str | None, ServedModel] = {}
    default_names: set[str] = set()  # What the servers would use for a request with no `model`.
    # Where servers disagree about a name, the first in this order decides.
    for models in sorted(model_lists, key=_build_sort_key):
        base, context_tokens = models[0], get_context_tokens(models)
        template = templates.get(base["id"], UNKNOWN_TEMPLATE)
        base_name = served[base["id"]].canonical_name if base["id"] in served else base["id"]
        for model in models:
            name, is_adapter = model["id"], bool(model.get("parent"))
            is_alias = not is_adapter and bool(base.get("root")) and model.get("root") == base["root"]
            if model is base or is_alias:
                served.setdefault(name, ServedModel(base_name, template, context_tokens))
            elif is_adapter:  # It has the base model's template, but blocks of its own.
                served.setdefault(name, ServedModel(name, template, context_tokens))
            else:
                default_names.add(name)
        default_names.add(base_name)
    if len(default_names) == 1:
        served[None] = served[default_names.pop()]
    return served


def _build_sort_key(models: Models) -> tuple[str, int, str]:
    return models[0]["id"], -(get_context_tokens(models) or 0), fingerprint_models(models)
