"""The client listener's TLS certificate, reloaded when its files are renewed.

The two files are not replaced atomically, and a partially written chain is still valid PEM, so a renewal
applies only after both files are unchanged for DEBOUNCE_POLLS.
"""

import ssl
from pathlib import Path
from typing import Any

from prefix_router.config.yaml_reader import ConfigError

DEBOUNCE_POLLS = 6
RETRY_POLLS = 240  # A load can fail for a transient local reason, such as file descriptor exhaustion.


class _DelegatingContext(ssl.SSLContext):
    """A listener's SSLContext cannot be replaced, so this one creates each connection from `delegate`."""

    delegate: ssl.SSLContext

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        return self.delegate.wrap_bio(*args, **kwargs)


class Certificate:
    def __init__(self, cert_path: Path, key_path: Path) -> None:
        """Raises ConfigError if the files cannot be loaded."""
        self.cert_path = cert_path
        self.key_path = key_path
        self.context = _DelegatingContext(ssl.PROTOCOL_TLS_SERVER)
        self._file_versions: object = None
        self._polls_until_load = 0  # Zero or negative while no load is pending.
        self._load_files()

    def poll_files(self) -> bool:
        """Returns whether renewed files were loaded. After a ConfigError the previous pair stays in use."""
        previous_versions, self._file_versions = self._file_versions, self._stat_files()
        is_unchanged = self._file_versions == previous_versions
        self._polls_until_load = self._polls_until_load - 1 if is_unchanged else DEBOUNCE_POLLS
        if self._polls_until_load:
            return False
        self._polls_until_load = RETRY_POLLS  # A successful load cancels the retry.
        self._load_files()
        return True

    def _load_files(self) -> None:
        self._file_versions = self._stat_files()
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.cert_path, self.key_path, password="")
        except ssl.SSLError:
            raise ConfigError(
                "The tls files must be PEM, and `key` must match `cert` and have no passphrase."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"A tls file cannot be read ({error.strerror}). "
                "A relative path starts from the YAML file's directory."
            ) from None
        self.context.delegate, self._polls_until_load = context, 0

    def _stat_files(self) -> object:
        """Returns a value that changes whenever either file does."""
        try:
            stats = self.cert_path.stat(), self.key_path.stat()
        except OSError:
            return None
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
