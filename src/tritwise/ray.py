"""More than one machine: a callable for Ray Data, and an application for Ray Serve.

Each worker loads the model itself, so `model` must be a hub name or a path that every node has.
"""

import os
from collections.abc import Iterator, Mapping
from math import floor
from typing import TYPE_CHECKING, Any

import numpy as np

from tritwise.errors import ArgumentError, DTypeError, TritwiseError
from tritwise.machine import set_threads
from tritwise.plan import Rule
from tritwise.runtime import Model, load
from tritwise.runtime.model import CONTINUATION_TOKENS
from tritwise.runtime.options import Options
from tritwise.runtime.stream import Stream, read_all
from tritwise.server.settings import API_KEY_VARIABLE, Settings
from tritwise.text.reply import Reply

try:
    import ray
except ModuleNotFoundError:
    raise TritwiseError("tritwise.ray needs Ray. Run: pip install 'tritwise[ray]'") from None

if TYPE_CHECKING:
    from ray.serve import Application

COLUMNS = ("reply", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens", "error")


class Generate:
    """For `Dataset.map_batches`: adds `COLUMNS` to each row. The rows of a batch share the engine's steps.

    A row holds text, token ids or a list of messages. With `chat`, text is taken as a user's message.
    A row that cannot be run is kept, with the reason in `error`. `options` are those of `Model.generate`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        column: str = "prompt",
        *,
        chat: bool = False,
        max_tokens: int = CONTINUATION_TOKENS,
        thinking: bool | None = None,
        device: str = "auto",
        activations: Rule | None = None,
        context: int | None = None,
        **options: Any,
    ) -> None:
        Options().updated(options)  # a wrong option is no fault of a row
        if not isinstance(max_tokens, int) or max_tokens < 1:
            raise ArgumentError(f"max_tokens is {max_tokens!r}, but must be a whole number, at least 1.")
        self.model = _load_in_worker(model, device=device, activations=activations, context=context)
        self.column, self.chat, self.thinking = column, chat, thinking
        self.options = {"max_tokens": max_tokens, **options}

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self.column not in batch:
            raise ArgumentError(f"There is no column {self.column!r}. Set column to one of {list(batch)}.")
        if taken := [name for name in COLUMNS if name in batch]:
            raise ArgumentError(f"The results would overwrite the columns {taken}. Rename those first.")
        errors: list[str] = []

        def streams() -> Iterator[Stream]:
            for value in batch[self.column]:
                try:
                    stream = self._start(_plain(value))
                except (ArgumentError, DTypeError) as error:
                    errors.append(str(error))
                else:
                    errors.append("")
                    yield stream

        written = iter(read_all(self.model.engine, streams()))
        replies = [Reply() if error else next(written) for error in errors]
        columns = (
            np.array([str(reply) for reply in replies], object),
            np.array([reply.reasoning for reply in replies], object),
            np.array([reply.finish_reason or "error" for reply in replies], object),
            np.array([reply.prompt_tokens for reply in replies], np.int64),
            np.array([len(reply.tokens) for reply in replies], np.int64),
            np.array(errors, object),
        )
        return {**batch, **dict(zip(COLUMNS, columns, strict=True))}

    def _start(self, value: Any) -> Stream:
        if self.chat and isinstance(value, str):
            value = [{"role": "user", "content": value}]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return self.model.stream_chat(value, thinking=self.thinking, **self.options)
        return self.model.stream(value, **self.options)


def build_app(args: Mapping[str, Any]) -> "Application":
    """The server as a Ray Serve application: `serve run tritwise.ray:build_app model=bonsai-1.7b`.

    `args` has "model", and may have the keywords of `load`, "replicas", "cpus" and "gpus" (of each replica),
    and the fields of `Settings`.
    """
    from ray import serve

    rest = dict(args)
    if "model" not in rest:
        raise ArgumentError('The application needs a model, such as {"model": "bonsai-1.7b"}.')
    model = os.fspath(rest.pop("model"))
    for name in rest.keys() & {"context", "replicas", "slots", "queue", "max_body_bytes"}:
        rest[name] = _number(name, rest[name], int)
    for name in rest.keys() & {"cpus", "gpus", "client_seconds"}:
        rest[name] = _number(name, rest[name], float)
    loading = {name: rest.pop(name) for name in rest.keys() & {"device", "activations", "context"}}
    replicas = rest.pop("replicas", 1)
    resources = {"num_cpus": rest.pop("cpus", 1), "num_gpus": rest.pop("gpus", 0)}
    if isinstance(hosts := rest.get("allowed_hosts"), str):
        rest["allowed_hosts"] = tuple(hosts.split(","))
    for name in rest.keys() - vars(Settings()).keys():
        raise ArgumentError(f"Unknown argument {name!r}. See the documentation of build_app.")
    settings = Settings(**{"name": model, "api_key": os.environ.get(API_KEY_VARIABLE) or None, **rest})

    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="tritwise",
        num_replicas=replicas,
        ray_actor_options=resources,
        # Room for more than the server takes, so that an overload meets its 429 and not Ray's endless queue.
        max_ongoing_requests=2 * (settings.slots + settings.queue),
    )
    return deployment.bind(model, loading, settings)


class _Replica:
    def __init__(self, model: str, loading: dict[str, Any], settings: Settings) -> None:
        self.model, self.settings = _load_in_worker(model, **loading), settings

    def __serve_build_asgi_app__(self) -> Any:
        from tritwise.server.app import create_app

        return create_app(self.model, self.settings)


def _load_in_worker(source: str | os.PathLike[str], **loading: Any) -> Model:
    """Workers share a node, so each runs as many threads as Ray gave it cores."""
    if ray.is_initialized() and (worker := ray.get_runtime_context()).get_actor_id():
        set_threads(max(1, floor(worker.get_assigned_resources().get("CPU", 1))))
    return load(source, **loading)


def _plain(value: Any) -> Any:
    """Ray Data hands over lists as arrays, at any depth."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return {key: _plain(each) for key, each in value.items()} if isinstance(value, dict) else value


def _number(name: str, value: Any, kind: type) -> Any:
    """`serve run` passes every argument as text."""
    try:
        return kind(str(value))
    except ValueError:
        raise ArgumentError(f"{name} is {value!r}, but must be a {'whole ' * (kind is int)}number.") from None
