"""The router's size limits and timeouts. docs/api.md states each of these."""

MAX_BODY_BYTES = 64 << 20
MAX_INLINE_BYTES = 1 << 20  # A larger body is parsed in another process, since parsing holds the GIL.
MAX_PARSER_BYTES = 1 << 30  # The memory of that process.
MAX_BUFFERED_BYTES = 1 << 30  # All request bodies together, with the prompt text parsed from them.
MAX_BUFFERED_FOR_LARGE_BYTES = 768 << 20  # The rest is kept for bodies up to MAX_INLINE_BYTES.
MAX_HEADERS = 128
MAX_HEADER_BYTES = 16 << 10
MAX_RESPONSE_ID_CHARS = 256
MAX_IDENTIFIER_CHARS = 1024  # Of a model name or an ID in a body. The rest is ignored in routing.
MAX_ERROR_MESSAGE_CHARS = 2000  # Of a replica's error that is sent on as an event.
MAX_RESPONSE_HEAD_BYTES = 64 << 10
MAX_BUSY_RESPONSE_BYTES = 128 << 10  # The body of a 503, buffered while other replicas are tried.
MAX_VALIDATED_BYTES = 4 << 20  # Of an unstreamed response or one line of a stream, buffered for validation.

CLIENT_IDLE_TIMEOUT_S = 75.0  # For a request's whole head, from connecting or from the last response.
UPLOAD_WINDOW_S = 20.0
MIN_UPLOAD_BYTES = 16 << 10  # In each window.
CLIENT_WRITE_TIMEOUT_S = 300.0
KEEP_ALIVE_DELAY_S = 10.0  # In the queue, before a stream gets its 200 and its first comment.
KEEP_ALIVE_INTERVAL_S = 5.0

CONNECT_TIMEOUT_S = 5.0
LOOKUP_TIMEOUT_S = 5.0
ISOLATION_WAIT_S = (
    10.0  # For a replica's first isolation verdict, when no verified replica can serve a tenant.
)
MAX_BUSY_REPLICAS = 8  # The most 503 responses to one request before the client receives the last.
