"""Compares the router's predicted cache hits with a real engine's, for requests that depend on the template.

The replica needs --enable-prompt-tokens-details, a tool call parser and a context of 8,192 tokens.
"""

import asyncio
import secrets
from collections.abc import Iterator

import aiohttp
import msgspec
import typer

from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.template_cases import Body, TemplateCase, generate_cases, predict_cached_fraction
from prefix_router.cluster import probes
from prefix_router.cluster.template_learner import probe_template
from prefix_router.config.schema import ReplicaConfig
from prefix_router.protocol.api import Api
from prefix_router.protocol.served_models import build_served_models

PATHS = {Api.CHAT: "/v1/chat/completions", Api.MESSAGES: "/v1/messages", Api.RESPONSES: "/v1/responses"}
TOLERANCE = 0.05  # Of the prompt.
TIMEOUT_S = 60.0


def generate_named_cases(model_names: list[str]) -> Iterator[TemplateCase]:
    model = {"model": model_names[0]}
    for api in PATHS:
        for case in generate_cases(api):
            yield case._replace(first=case.first | model, second=case.second | model)
    body = next(generate_cases(Api.CHAT)).first
    yield TemplateCase("model omitted", Api.CHAT, body | model, body)
    for name in model_names[1:]:
        yield TemplateCase(f"model {name}", Api.CHAT, body | model, body | {"model": name})


async def fetch_cached_fraction(
    session: aiohttp.ClientSession, replica: ReplicaConfig, api: Api, body: Body
) -> float | None:
    """None if the replica does not serve the request."""
    response = await probes.fetch(session, replica, PATHS[api], body, TIMEOUT_S)
    if response.status != 200 or not response.body:
        return None
    usage = msgspec.json.decode(response.body)["usage"]
    if api is Api.MESSAGES:
        cached_tokens = usage.get("cache_read_input_tokens", 0)
        prompt_tokens = usage["input_tokens"] + cached_tokens + usage.get("cache_creation_input_tokens", 0)
    else:
        prefix = "prompt" if api is Api.CHAT else "input"
        cached_tokens, prompt_tokens = (
            usage[f"{prefix}_tokens_details"]["cached_tokens"],
            usage[f"{prefix}_tokens"],
        )
    return float(cached_tokens / prompt_tokens)


async def compare_predictions(replica: ReplicaConfig) -> None:
    async with probes.create_session() as session:
        model_list = probes.parse_models(await probes.fetch(session, replica, "/v1/models"))
        if not model_list:
            raise typer.BadParameter(f"{replica.url}/v1/models lists no model")
        names = [model["id"] for model in model_list]
        template = await probe_template(session, replica, names[0])
        models = build_served_models([model_list], {names[0]: template})
        print(f"Template: {template.describe_rules()}\n")
        print_heading("Second request", "API", "Cached", "Predicted", "With no learning")
        errors = []
        for name, api, first, second in generate_named_cases(names):
            salt = {"cache_salt": secrets.token_hex(8)}
            await fetch_cached_fraction(session, replica, api, first | salt)
            cached = await fetch_cached_fraction(session, replica, api, second | salt)
            if cached is None:
                print_row(name, api.value, "not served", "", "")
                continue
            predictions = [predict_cached_fraction(api, first, second, known) for known in (models, None)]
            errors.append([abs(prediction - cached) for prediction in predictions])
            print_row(name, api.value, *[f"{fraction:.0%}" for fraction in (cached, *predictions)])
    learned, unlearned = (
        sum([error <= TOLERANCE for error in column]) for column in zip(*errors, strict=True)
    )
    print(f"\nWithin {TOLERANCE:.0%} of the prompt: {learned} of {len(errors)}; {unlearned} with no learning")


def main(url: str, api_key: str | None = typer.Option(None, envvar="VLLM_API_KEY")) -> None:
    asyncio.run(compare_predictions(ReplicaConfig(url, "replica", api_key=api_key)))


if __name__ == "__main__":
    typer.run(main)
