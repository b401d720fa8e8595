"""Writes the files in `golden/`, which pin the behaviour of a released `prefix-router`.

The committed files were produced by release 0.1.0 (commit f735028). To regenerate them, install a release in
its own virtual environment and run this from the repository root:

    python -m tests.compatibility.generate_golden RELEASE_VENV/bin/prefix-router [NAME ...]

NAME limits the run to `golden/NAME.json`. Only `simulate.json` may be regenerated from an unreleased build,
after an intended change to scheduling or to the simulator. A difference from any other file is a breaking
change.

Everything in this directory is black-box: it uses processes, HTTP, Redis and files, and imports nothing from
`prefix_router`. The tests run the same `capture_*` functions on the current code and compare the results.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.compatibility.capture_admin import capture_admin
from tests.compatibility.capture_commands import build_release_command, capture_measure, capture_simulate
from tests.compatibility.capture_redis import capture_redis_load, capture_redis_state
from tests.compatibility.golden_files import GOLDEN_DIRECTORY

CAPTURE_FUNCTIONS = {
    "admin": capture_admin,
    "measure": capture_measure,
    "redis_load": capture_redis_load,
    "redis_state": capture_redis_state,
    "simulate": capture_simulate,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("executable", type=Path, help="the prefix-router executable of a release")
    parser.add_argument("names", nargs="*", choices=CAPTURE_FUNCTIONS, help="default: all")
    arguments = parser.parse_args()
    for name in arguments.names or CAPTURE_FUNCTIONS:
        with TemporaryDirectory() as directory:
            captured = CAPTURE_FUNCTIONS[name](build_release_command(arguments.executable), Path(directory))
        path = GOLDEN_DIRECTORY / f"{name}.json"
        path.write_text(json.dumps(captured, indent=1) + "\n")
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
