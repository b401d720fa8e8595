"""Which replica serves a request, and when. No I/O; the caller passes the time."""
