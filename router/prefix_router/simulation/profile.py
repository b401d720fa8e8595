"""The engine model's parameters and step-time formula.

The defaults are for an 8B model on one 80 GB H100. They are estimated from datasheet rates, not measured.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EngineProfile:
    speed: float = 1.0  # Divides every duration.
    cache_tokens: int = 420_000
    block_tokens: int = 64
    step_tokens: int = 8192  # vLLM's max_num_batched_tokens.
    max_sequences: int = 1024  # vLLM's max_num_seqs.
    prefix_caching: bool = True
    min_step_s: float = 6.5e-3  # Time to read the weights.
    token_s: float = 22e-6  # Compute time per token in the batch.
    prefill_pair_s: float = 0.9e-9  # Attention time per (new token, earlier token) pair.
    decode_context_s: float = 46e-9  # Time to read one context token's KV during decode.
    cpu_cache_tokens: int = 0  # The size of the CPU tier; 0 for none.
    load_token_s: float = 3e-6  # Time to copy one token's KV from the CPU tier to the GPU.
    kv_bytes_per_token: int = 131_072  # Converts the CPU tier's size between bytes and tokens.

    @property
    def block_count(self) -> int:
        return self.cache_tokens // self.block_tokens

    def estimate_prefill_s(self, prompt_tokens: int) -> float:
        """The prefill time of an uncached prompt on an idle engine."""
        return self.estimate_step_s(prompt_tokens, prompt_tokens * (prompt_tokens - 1) // 2, 0)

    def estimate_step_s(self, batch_tokens: int, prefill_pairs: int, decode_context_tokens: int) -> float:
        return (
            max(self.min_step_s, self.token_s * batch_tokens)
            + self.prefill_pair_s * prefill_pairs
            + self.decode_context_s * decode_context_tokens
        ) / self.speed
