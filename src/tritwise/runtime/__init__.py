"""Running a model: the cache, the batching engine, and the `Model` that users hold."""

from tritwise.runtime.model import Model, load

__all__ = ["Model", "load"]
