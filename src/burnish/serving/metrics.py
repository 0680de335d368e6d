"""What /metrics reports. No label holds a model's name, of which training makes thousands."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(
        self, running: Callable[[], int], waiting: Callable[[], int], adapters: Callable[[], int]
    ) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"burnish_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"burnish_{name}", text, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests that have ended.", "route", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of completed requests.")
        self.reply_tokens = counter("completion_tokens", "Reply tokens of completed requests.")
        self.first_token = histogram("first_token_seconds", "From a request to its first token.")
        self.duration = histogram("request_seconds", "From a request to its last token.")
        for name, text, read in (
            ("replies_running", "Replies in the batch.", running),
            ("replies_waiting", "Replies that are accepted, and not in the batch.", waiting),
            ("adapters", "Adapters that are served.", adapters),
        ):
            Gauge(f"burnish_{name}", text, registry=registry).set_function(read)
