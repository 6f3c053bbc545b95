"""Servers on loopback, and small models for them."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import openai

import tritwise as tw
from tests.text.vocabularies import CHATML, byte_metadata
from tritwise.models.synthetic import TINY, random_checkpoint
from tritwise.server.app import create_app
from tritwise.server.host import bind, create_server, url_of
from tritwise.server.settings import Settings

SMALL = replace(TINY, layers=1, width=64, ffn_width=64, head_dim=16, rope_dims=16, vocabulary=270)
HI = [{"role": "user", "content": "Hi"}]
PATIENCE = 300


def small_model(template=CHATML):
    """Random weights, a token for each byte, and a few rows of the head that are no token at all."""
    return tw.Model(replace(random_checkpoint(SMALL, "f32"), metadata=byte_metadata(template)), "reference")


class Client:
    def __init__(self, url, key="none"):
        self.url = url
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE, http_client=direct
        )
        self.name = self.openai.models.list().data[0].id

    def chat(self, messages=HI, **fields):
        return self.openai.chat.completions.create(model=self.name, messages=messages, **fields)

    def complete(self, prompt="a", **fields):
        return self.openai.completions.create(model=self.name, prompt=prompt, **fields)

    def connect(self):
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)

    def begin(self, route, body=None, **headers):
        """Send a request as it is, and leave its reply unread."""
        connection = self.connect()
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", route, data, headers)
        return connection

    def raw(self, route, body=None, **headers):
        return finish(self.begin(route, body, **headers))

    def metric(self, name):
        lines = self.raw("/metrics")[1].splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"tritwise_{name} ")), 0)


def finish(connection):
    """The status and the body."""
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    return response.status, json.loads(text) if text.startswith("{") else text


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(model, **settings):
    settings = Settings(**settings)
    with bind("127.0.0.1", 0, settings) as listener:
        listener.listen()
        server = create_server(create_app(model, settings), drain_seconds=1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            client = Client(url_of(listener), settings.api_key or "none")
            with client.openai:
                yield client
        finally:
            server.should_exit = True
            thread.join()
