"""Runs `prefix-router` with a timer that samples its event loop's delay.

`python -m loadtests.support.loop_delay FILE serve ...` appends a line to FILE for each sample: how late the
timer fired, and the most of that delay that the loop's own CPU time explains.
"""

import asyncio
import sys
import time
from pathlib import Path
from typing import Any, TextIO
from unittest.mock import patch

from prefix_router.cli.main import app
from prefix_router.server import worker

SAMPLE_INTERVAL_S = 0.01


async def _sample_forever(samples_file: TextIO) -> None:
    while True:
        started_at, started_cpu_s = time.monotonic(), time.thread_time()
        await asyncio.sleep(SAMPLE_INTERVAL_S)
        delay_s = max(0, time.monotonic() - started_at - SAMPLE_INTERVAL_S)
        print(delay_s, min(delay_s, time.thread_time() - started_cpu_s), file=samples_file)


def main() -> None:
    serve = worker._serve
    with Path(sys.argv.pop(1)).open("a", buffering=1) as samples_file:

        async def serve_and_sample(*arguments: Any) -> None:
            sampling = asyncio.create_task(_sample_forever(samples_file))
            await serve(*arguments)
            sampling.cancel()

        with patch.object(worker, "_serve", serve_and_sample):
            app()


if __name__ == "__main__":
    main()
