"""A JSON file of finished runs by key, so that a repeated command skips them."""

from pathlib import Path

import msgspec


class ResultsFile[Run]:
    def __init__(self, path: Path, run_type: type[Run]) -> None:
        self._path, self._run_type = path, run_type
        self.runs = self._read_runs()
        self.new_keys: set[str] = set()  # The keys that this process saved.

    def save_run(self, key: str, run: Run) -> None:
        """Keep the runs that another process has saved since the last read."""
        self.runs = self._read_runs() | {key: run}
        self.new_keys.add(key)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self._path.with_suffix(".tmp")
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(self.runs)))
        temporary_path.replace(self._path)

    def _read_runs(self) -> dict[str, Run]:
        if not self._path.exists():
            return {}
        raw_runs = msgspec.json.decode(self._path.read_bytes(), type=dict[str, msgspec.Raw])
        return {key: msgspec.json.decode(raw, type=self._run_type) for key, raw in raw_runs.items()}
