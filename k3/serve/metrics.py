"""Prometheus metrics. No label holds anything that a client wrote."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from k3.serve.replica import ReplicaRouter

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, router: ReplicaRouter) -> None:
        self.router, self.registry = router, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"k3_{name}", meaning, labels, registry=self.registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"k3_{name}", meaning, ["size"], registry=self.registry, buckets=SECONDS
            )

        self.requests = counter(
            "requests", "By status; 499 is a client that left", "path", "status"
        )
        self.tokens = counter("tokens", "Of prompts, cached among those, and written", "kind")
        self.passes = counter("passes", "Passes of the target model that wrote those tokens")
        self.first_token = histogram("first_token_seconds", "From a request to its first token")
        self.duration = histogram("request_seconds", "From a request to its last token")

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("k3_replica_up", "Whether it serves", labels=["replica"])
        restarts = CounterMetricFamily("k3_replica_restarts", "After failures", labels=["replica"])
        running, waiting = (
            GaugeMetricFamily(f"k3_requests_{state}", "By size class", labels=["replica", "size"])
            for state in ("running", "waiting")
        )
        for name, replica in self.router.replicas.items():
            up.add_metric([name], replica.up.is_set())
            restarts.add_metric([name], replica.restarts)
            for budget in replica.budgets:
                running.add_metric([name, str(budget.size.prompt_tokens)], len(budget.running))
                waiting.add_metric([name, str(budget.size.prompt_tokens)], len(budget.waiting))
        yield from (up, restarts, running, waiting)
