"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict = {"namespace": "tritwise", "registry": self.registry}
        self.requests = Counter("requests", "HTTP requests that have ended", ["route", "status"], **ours)
        self.replies = Counter("replies", "Replies that have ended", ["finish_reason"], **ours)
        self.prompt_tokens = Counter("prompt_tokens", "Prompt tokens, cached or not", **ours)
        self.cached_tokens = Counter("cached_tokens", "Prompt tokens that were in the cache", **ours)
        self.generated_tokens = Counter("generated_tokens", "Tokens of replies that have ended", **ours)
        self.running = Gauge("running_replies", "Replies that hold a slot", **ours)
        self.waiting = Gauge("waiting_replies", "Replies that wait for a slot", **ours)
        self.cache_pages = Gauge("cache_pages_in_use", "Pages of the key-value cache in use", **ours)
        self.first_token = Histogram("first_token_seconds", "From queueing on", buckets=SECONDS, **ours)
        self.duration = Histogram("reply_seconds", "From queueing to the end", buckets=SECONDS, **ours)
