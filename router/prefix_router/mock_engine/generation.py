"""The generation state of one API request: the engine publishes tokens and the handler consumes them."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple

from prefix_router.mock_engine.fake_model import BYTES_PER_TOKEN
from prefix_router.simulation.engine import Sequence


class TextDelta(NamedTuple):
    choice_index: int
    text: str
    is_first: bool
    is_last: bool


@dataclass(eq=False)
class Choice:
    """One output sequence. `text` is precomputed, and is published as the engine generates its tokens."""

    sequence: Sequence
    text: str
    published_tokens: int = 0
    consumed_tokens: int = 0

    @property
    def is_finished(self) -> bool:
        return self.published_tokens == self.sequence.output_tokens

    @property
    def is_consumed(self) -> bool:
        return self.consumed_tokens * BYTES_PER_TOKEN >= len(self.text)


class Generation:
    def __init__(
        self,
        choices: list[Choice],
        choices_per_prompt: int,
        has_token_limit: bool,
        is_streaming: bool,
        block_tokens: int,
    ) -> None:
        """`block_tokens` is 0 when prefix caching is disabled."""
        self.choices = choices
        self.has_token_limit = has_token_limit  # The fake model always generates up to the limit.
        self.is_streaming = is_streaming
        self.is_aborted = False
        self.update_event = asyncio.Event()
        self._prompt_sequences = [choice.sequence for choice in choices[::choices_per_prompt]]
        self._block_tokens = block_tokens

    @property
    def is_finished(self) -> bool:
        return all(choice.is_finished for choice in self.choices)

    @property
    def prompt_tokens(self) -> int:
        return sum(sequence.prompt_tokens for sequence in self._prompt_sequences)

    @property
    def cached_tokens(self) -> int:
        return sum(sequence.cached_tokens or 0 for sequence in self._prompt_sequences)

    @property
    def cache_write_tokens(self) -> int:
        """The prompt tokens that this request added to the prefix cache."""
        block_tokens = self._block_tokens
        return self.prompt_tokens // block_tokens * block_tokens - self.cached_tokens if block_tokens else 0

    @property
    def output_tokens(self) -> int:
        return sum(choice.published_tokens for choice in self.choices)

    async def stream_deltas(self) -> AsyncIterator[TextDelta]:
        """Yields new text until the generation finishes or is aborted. A slow consumer gets larger deltas."""
        while not self.is_aborted and not all(choice.is_consumed for choice in self.choices):
            await self.update_event.wait()
            self.update_event.clear()
            for index, choice in enumerate(self.choices):
                start, end = choice.consumed_tokens, choice.published_tokens
                if end > start:
                    choice.consumed_tokens = end
                    text = choice.text[start * BYTES_PER_TOKEN : end * BYTES_PER_TOKEN]
                    yield TextDelta(index, text, start == 0, choice.is_finished)

    async def wait_until_done(self) -> None:
        async for _ in self.stream_deltas():
            pass
