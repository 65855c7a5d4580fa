"""Running the HTTP server on loopback, and calling it."""

import contextlib
import http.client
import json
import threading
from typing import NamedTuple

import uvicorn

from mmists_jax.server import listening
from mmists_jax.server.app import create_app


class Client(NamedTuple):
    port: int

    def send(self, path, body=None, **headers):
        """Returns the status and the parsed body. A dict is sent as JSON."""
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | headers
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, 300)
        ) as connection:
            connection.request("GET" if body is None else "POST", path, content, headers)
            response = connection.getresponse()
            is_json = response.getheader("Content-Type") == "application/json"
            return response.status, json.load(response) if is_json else response.read()


@contextlib.contextmanager
def serve_in_thread(get_model, api_key=None):
    listener = listening.open_socket("127.0.0.1", 0)
    server = uvicorn.Server(uvicorn.Config(create_app(get_model, api_key), log_config=None))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield Client(listener.getsockname()[1])
    finally:
        server.should_exit = True
        thread.join()
