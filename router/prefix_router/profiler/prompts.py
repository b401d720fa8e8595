"""Generates prompts of a given token count, with no tokenizer."""

import secrets
from dataclasses import dataclass

from prefix_router.simulation.synthetic_text import generate_prose

NONCE_TOKENS = 8  # Approximate.


@dataclass
class TextGenerator:
    bytes_per_token: float = 4.0  # Calibrated from the replica's token counts.

    def generate_text(self, token_count: int, seed: str = "") -> str:
        return generate_prose(seed, int(token_count * self.bytes_per_token)).rpartition(" ")[0] + "\n"


def generate_nonce() -> str:
    """A first line that makes a prompt cold."""
    return f"{secrets.randbelow(10**10):010}\n"
