"""The Prometheus metrics of one server."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

LATENCY_BUCKETS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.images = Counter("rcmodel_images", "Images by outcome.", ["outcome"], registry=registry)
        self.responses = Counter("rcmodel_responses", "HTTP responses by status.", ["status"], registry=registry)
        self.events = Counter("rcmodel_events", "Runtime events by kind.", ["kind"], registry=registry)
        self.latency = Histogram(
            "rcmodel_predict_seconds", "Time from upload to answer.", buckets=LATENCY_BUCKETS, registry=registry
        )
        self.batch_size = Histogram(
            "rcmodel_batch_size", "Images per forward pass.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        self.pending = Gauge("rcmodel_pending_images", "Images that wait for an answer.", registry=registry)
        self.version = Gauge("rcmodel_version", "The model version in service.", registry=registry)
        self.labels = Gauge("rcmodel_labels", "Stored images that have a label.", registry=registry)
        self.problems = Gauge("rcmodel_problems", "Failing background jobs.", registry=registry)
        self.under_attack = Gauge("rcmodel_under_attack", "1 while an attack is suspected.", registry=registry)
        self.health = Gauge("rcmodel_health", "1 for the model's current health.", ["health"], registry=registry)
