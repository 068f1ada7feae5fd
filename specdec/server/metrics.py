"""What /metrics shows. An output is counted once, when it ends."""

from collections import Counter as Tally

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from specdec.server.choice import Choice
from specdec.server.wire import Capacity, Occupancy

SECONDS = [digit * 10.0**power for power in range(-4, 3) for digit in (1, 2.5, 5)]


class Metrics:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity, self.registry = capacity, CollectorRegistry()
        self.responses = self.counter("responses", "Responses to completion requests", "status")
        self.outputs = self.counter("outputs", "Outputs that have ended", "finish_reason")
        self.prompt_tokens = self.counter("prompt_tokens", "Tokens in prompts")
        self.cached_tokens = self.counter("cached_tokens", "Tokens in prompts that the prefix cache held")
        self.completion_tokens = self.counter("completion_tokens", "Tokens in outputs")
        self.drafts = self.counter("drafts", "Chains and trees of drafts verified")
        self.draft_tokens = self.counter("draft_tokens", "Tokens in those chains and trees")
        accepted = self.counter("accepted_tokens", "Drafts kept, by their place after the anchor", "position")
        self.accepted = [accepted.labels(position) for position in range(capacity.drafts)]

        self.engine_up = self.gauge("engine_up", "1 while the engine runs", 1)
        self.preparing = self.gauge("requests_preparing", "Requests being read or encoded", 0)
        self.queue_depth = self.gauge("queue_depth", "Outputs waiting for a slot or for pages", 0)
        self.free_slots = self.gauge("free_slots", "Slots that no output holds", capacity.slots)
        self.free_pages = self.gauge("free_pages", "Cache pages that no output holds", capacity.pages)
        self.gauge("slots", "All slots", capacity.slots)
        self.gauge("pages", "All cache pages", capacity.pages)

        self.first_token = self.histogram("time_to_first_token_seconds", "From arrival to the first token")
        self.per_token = self.histogram("time_per_output_token_seconds", "An output's mean after its first token")
        self.latency = self.histogram("latency_seconds", "From arrival to the last token")

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="specdec", registry=self.registry)

    def gauge(self, name: str, meaning: str, value: int) -> Gauge:
        gauge = Gauge(name, meaning, namespace="specdec", registry=self.registry)
        gauge.set(value)
        return gauge

    def histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, namespace="specdec", registry=self.registry, buckets=SECONDS)

    def show(self, occupancy: Occupancy) -> None:
        self.queue_depth.set(occupancy.waiting)
        self.free_slots.set(occupancy.free_slots)
        self.free_pages.set(occupancy.free_pages)

    def count_choice(self, choice: Choice) -> None:
        tokens, steps = len(choice.token_ids), len(choice.step_lengths)
        self.outputs.labels(choice.finish_reason or ("error" if choice.fault else "abort")).inc()
        self.completion_tokens.inc(tokens)
        if self.capacity.drafts:
            self.drafts.inc(sum(map(bool, choice.step_drafts)))
            self.draft_tokens.inc(sum(choice.step_drafts))
            lengths = Tally(choice.step_lengths)
            for position, accepted in enumerate(self.accepted):
                steps -= lengths[position + 1]  # a step of n tokens kept n - 1 drafts
                accepted.inc(steps)
        if tokens:
            self.first_token.observe(choice.first_token_at - choice.arrived_at)
        if choice.finish_reason is not None:
            self.latency.observe(choice.last_token_at - choice.arrived_at)
            if tokens > 1:
                self.per_token.observe((choice.last_token_at - choice.first_token_at) / (tokens - 1))
