"""A local HTTP server for the length of a test."""

import contextlib
import http.server
import threading


@contextlib.contextmanager
def serving(handler, monkeypatch):
    """Yields the server, with its address as `url`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(handler, "log_message", lambda *_: None)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
