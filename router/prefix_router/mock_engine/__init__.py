"""A mock vLLM replica: its HTTP API and metrics over the engine model, in real time."""
