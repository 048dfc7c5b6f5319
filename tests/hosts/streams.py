from contextlib import contextmanager


@contextmanager
def open_stream(http, route, body):
    """Enters once the first event has arrived, and hangs up on leaving."""
    with http.stream("POST", route, json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data: ")
        yield
