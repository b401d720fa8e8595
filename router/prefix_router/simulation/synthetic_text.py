"""Synthetic prompt text. It uses common words, so a real tokenizer splits it much like English."""

import random

_WORDS = (  # noqa: SIM905
    "about after again answer before begin between bridge change child country early every field follow "
    "friend great house island large learn little money morning never number often order people place "
    "point question right school small sound still story study think under water where world write year"
).split()


def generate_prose(seed: str, size_bytes: int) -> str:
    """Deterministic in `seed`."""
    return " ".join(random.Random(seed).choices(_WORDS, k=size_bytes // 5 + 1))[:size_bytes]
