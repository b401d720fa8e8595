"""Writes recording files into a directory of bounded size. Every call blocks.

Each writer appends to its own file, and deletes the oldest files of any writer to stay under the limit. So
writers need no lock, and a line truncated by a killed process is always the last of its file.
"""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from prefix_router.observability.recording.format import FILE_PATTERN

FILES_PER_FULL_DIRECTORY = 32


class RotatingWriter:
    def __init__(self, directory: Path, max_total_bytes: int) -> None:
        self.directory = directory
        self.max_total_bytes = max_total_bytes
        self.max_file_bytes = max_total_bytes // FILES_PER_FULL_DIRECTORY
        self._path: Path | None = None

    def append_lines(self, header: bytes, lines: bytes) -> None:
        """Writes all of `lines`, or none and raises OSError. A new file begins with `header`."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._delete_oldest_files(len(header) + len(lines))
        size = _get_mtime_and_size(self._path)[1] if self._path else 0
        if self._path is None or not size or size + len(lines) > self.max_file_bytes:
            name = f"traffic-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}.jsonl"
            self._path, size, lines = self.directory / name, 0, header + lines
        # Without O_CREAT, a file that another writer has just deleted cannot be recreated with no header.
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | (0 if size else os.O_CREAT), 0o600)
        try:
            with open(descriptor, "ab") as file:
                file.write(lines)
        except OSError:
            path, self._path = self._path, None
            if size:
                os.truncate(path, size)
            else:
                path.unlink()
            raise

    def _delete_oldest_files(self, required_bytes: int) -> None:
        files = sorted((*_get_mtime_and_size(path), path) for path in self.directory.glob(FILE_PATTERN))
        excess_bytes = sum(size for _, size, _ in files) + required_bytes - self.max_total_bytes
        for _, size, path in files:
            if excess_bytes <= 0:
                return
            path.unlink(missing_ok=True)
            excess_bytes -= size


def _get_mtime_and_size(path: Path) -> tuple[int, int]:
    """Zeros if the file has been deleted."""
    with suppress(FileNotFoundError):
        stat = path.stat()
        return stat.st_mtime_ns, stat.st_size
    return 0, 0
