"""A multi-turn chat with no session ID, so its replica affinity depends only on the prompt prefix."""

import aiohttp

from prefix_router.simulation.synthetic_text import generate_prose

SYSTEM_PROMPT_COUNT = 10
SYSTEM_PROMPT_BYTES = 2000
USER_MESSAGE_BYTES = 1000
OUTPUT_TOKENS = 8


class Conversation:
    def __init__(self, index: int) -> None:
        self.replica_names: list[str] = []  # The name of the replica that served each turn.
        self.prompt_tokens = self.cached_tokens = 0
        self._index = index
        self._messages = [
            {
                "role": "system",
                "content": generate_prose(str(index % SYSTEM_PROMPT_COUNT), SYSTEM_PROMPT_BYTES),
            }
        ]

    async def send_turn(self, session: aiohttp.ClientSession, url: str) -> None:
        """Send the next turn to `url`. Raises aiohttp.ClientError on an error or an incomplete response."""
        user_message = {
            "role": "user",
            "content": generate_prose(f"{self._index}.{len(self.replica_names)}", USER_MESSAGE_BYTES),
        }
        request = {"messages": [*self._messages, user_message], "max_tokens": OUTPUT_TOKENS}
        async with session.post(
            f"{url}/v1/chat/completions", json=request, raise_for_status=True
        ) as response:
            completion = await response.json()
        self._messages += [user_message, completion["choices"][0]["message"]]
        self.replica_names.append(response.headers["X-Router-Replica"])
        self.prompt_tokens += completion["usage"]["prompt_tokens"]
        self.cached_tokens += completion["usage"]["prompt_tokens_details"]["cached_tokens"]
