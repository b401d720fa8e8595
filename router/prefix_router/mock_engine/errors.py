"""API errors, with vLLM's status codes, messages and JSON schemas."""

from typing import Any

_ANTHROPIC_ERROR_TYPES = {404: "not_found_error", 503: "overloaded_error"}


class ApiError(Exception):
    def __init__(self, status: int, error_type: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.error_type, self.param = status, error_type, param

    def build_body(self, path: str) -> dict[str, Any]:
        # Validation errors use OpenAI's schema on every route.
        if path.startswith("/v1/messages") and not isinstance(self, ValidationError):
            error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": error_type, "message": str(self)}}
        error = {"message": str(self), "type": self.error_type, "param": self.param, "code": self.status}
        return {"error": error}


class ValidationError(ApiError):
    def __init__(self, cause: Exception) -> None:
        super().__init__(400, "Bad Request", f"1 validation error:\n  {cause}")


class BadRequestError(ApiError):
    def __init__(self, message: str, param: str) -> None:
        super().__init__(400, "BadRequestError", message, param)


class ContextLengthError(BadRequestError):
    def __init__(self, context_tokens: int, prompt_tokens: int, output_tokens: int) -> None:
        super().__init__(
            f"This model's maximum context length is {context_tokens} tokens. However, you requested "
            f"{output_tokens} output tokens and your prompt contains {prompt_tokens} input tokens.",
            "input_tokens",
        )


class InvalidSaltError(BadRequestError):
    def __init__(self, max_length: int) -> None:
        rule = f"must be at most {max_length} characters and must not contain '@', '/', '\\', or NUL"
        super().__init__(f"Parameter 'cache_salt' {rule}.", "cache_salt")


class UnknownModelError(ApiError):
    def __init__(self, model: str) -> None:
        super().__init__(404, "NotFoundError", f"The model `{model}` does not exist.", "model")


class UnknownResponseError(ApiError):
    def __init__(self, response_id: str) -> None:
        message = f"Response with id '{response_id}' not found."
        super().__init__(404, "invalid_request_error", message, "response_id")


class NotCancellableError(ApiError):
    def __init__(self) -> None:
        super().__init__(400, "invalid_request_error", "Cannot cancel a synchronous response.", "response_id")


class QueueFullError(ApiError):
    def __init__(self) -> None:
        message = "The engine is currently busy and cannot accept new requests."
        super().__init__(503, "Service Unavailable", message)
