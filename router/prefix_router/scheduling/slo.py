"""A request's latency objective."""

import msgspec

GRACE_TOKENS = 10  # Decoding may take this many times `tpot_s` longer than `tpot_s` for each token.


class Slo(msgspec.Struct, frozen=True, gc=False):
    ttft_s: float = 5.0  # Time to first token, including time in the router.
    tpot_s: float = 0.05  # Time per output token after it.

    def is_met(self, ttft_s: float, decode_s: float, output_tokens: float) -> bool:
        return ttft_s <= self.ttft_s and decode_s <= self.tpot_s * (GRACE_TOKENS + output_tokens)


DEFAULT_SLO = Slo()
