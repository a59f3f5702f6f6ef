"""`surehand.metrics` in one process. tests/hosts/test_telemetry.py has it on real servers."""

import contextvars
import math
import os
import signal
import threading

import numpy as np
import pytest
from prometheus_client import REGISTRY, generate_latest

from support.servers import at_once
from surehand import Handler, metrics
from surehand.core.metrics import declaring, recording
from surehand.core.telemetry import Metric
from surehand.server import metrics as server
from surehand.server.metrics import PrometheusMetrics
from surehand.testing import Client
from surehand.workers.recovery import STALL, exit_reason_of


@pytest.fixture(autouse=True)
def new_worker(monkeypatch):
    """Gives a function that forgets the declared metrics, as a new worker process has none."""

    def forget():
        monkeypatch.setattr(declaring, "_families", {})
        recording.take_samples()

    forget()
    monkeypatch.setattr(recording._shared, "timer", None)
    yield forget
    recording.take_samples()
    while server._collectors:
        REGISTRY.unregister(server._collectors.popitem()[1])


def publish(model):
    for sample in recording.take_samples():
        PrometheusMetrics(model).record(sample)


def read(name, model="a", **labels):
    return REGISTRY.get_sample_value(name, {"model": model, **labels})


def test_only_the_three_classes_are_public():
    assert metrics.__all__ == ["Counter", "Gauge", "Histogram"]


def test_each_kind_adds_up_across_sends():
    counter = metrics.Counter("seen_total", "Seen.", ["plan", "self"])
    gauge = metrics.Gauge("level", "Level.")
    histogram = metrics.Histogram("size", "Size.", buckets=[1, 10, math.inf])
    metrics.Counter("unused", "Shown as zero.")
    for _ in range(2):
        counter.labels(self=1, plan="free").inc()
        counter.labels("free", "1").inc(np.float32(0.5))
        gauge.set(5)
        gauge.inc(2)
        gauge.dec()
        for value in (-1, 1, 2, 11):
            histogram.observe(value)
        publish("a")
    assert REGISTRY.get_sample_value("seen_total", {"model": "a", "plan": "free", "self": "1"}) == 3
    assert [read("level"), read("unused_total"), read("size_sum"), read("size_count")] == [
        6,
        0,
        26,
        8,
    ]
    assert [read("size_bucket", le=bound) for bound in ("1.0", "10.0", "+Inf")] == [4, 6, 8]


def test_no_count_is_lost_between_threads_and_sends():
    counter = metrics.Counter("busy", "Busy.", ["thread"])

    def count(thread):
        for step in range(30_000):
            counter.labels(thread % 2).inc()
            if thread == 0 and step % 100 == 0:
                publish("a")

    at_once(count, range(4))
    publish("a")
    assert read("busy_total", thread="0") == read("busy_total", thread="1") == 60_000


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: metrics.Counter("user-lookups", ""), "cannot name a metric"),
        (lambda: metrics.Counter("a\n", ""), "cannot name a metric"),
        (lambda: metrics.Counter("_total", ""), "cannot name a metric"),
        (lambda: metrics.Gauge("surehand_queue_items", ""), "surehand's own"),
        (lambda: metrics.Gauge("a", "", ["model"]), 'Rename the label "model"'),
        (lambda: metrics.Gauge("a", "", ["le"]), 'Rename the label "le"'),
        (lambda: metrics.Gauge("a", "", ["__name__"]), "cannot name a label"),
        (lambda: metrics.Gauge("a", "", ["b", "b"]), "twice"),
        (lambda: metrics.Gauge("a", "", "plan"), "a list of label names"),
        (lambda: metrics.Gauge("a", ["plan"]), "a description"),
        (lambda: metrics.Histogram("a", "", buckets=[2, 1]), "rising numbers"),
        (lambda: metrics.Histogram("a", "", buckets=[math.nan]), "rising numbers"),
        (lambda: metrics.Histogram("a", "", buckets=[]), "rising numbers"),
        (lambda: metrics.Gauge("taken", "", ["plan"]), 'clashes with the counter "taken"'),
        (lambda: metrics.Counter("taken", ""), r"has the labels \['plan'\]"),
        (lambda: metrics.Gauge("taken_total", ""), 'clashes with the counter "taken"'),
        (lambda: metrics.Counter("taken", "", ["plan"]).inc(), r"Call .labels\(plan="),
        (lambda: metrics.Counter("taken", "", ["plan"]).labels(plam=1), r"got \['plam'\]"),
        (lambda: metrics.Counter("taken", "", ["plan"]).labels(1, 2), "got 2 values"),
        (lambda: metrics.Counter("a", "").inc(-1), "Use a Gauge"),
        (lambda: metrics.Counter("a", "").inc("1"), "real number, not str"),
        (lambda: metrics.Gauge("a", "").set(math.nan), "finite numbers, and got nan"),
        (lambda: metrics.Histogram("a", "").observe(math.inf), "finite numbers, and got inf"),
        (lambda: [metrics.Gauge(f"a{n}", "") for n in range(200)], "in a label"),
    ],
)
def test_a_mistake_is_named_at_once(mistake, message):
    metrics.Counter("taken", "", ["plan"])
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_label_values_are_bounded_in_a_client_and_across_workers(new_worker, caplog):
    class Counting(Handler):
        def load(self, model_dir, device):
            self.seen = metrics.Counter("users", "Users\ud800.", ["user"])

        def predict(self, users):
            for user in users:
                self.seen.labels(user).inc()
            return users

    Client(Counting).predict(["\ud800\0" + "a" * 500, *range(1499)])
    assert len(recording._shared.unsent) == 1001
    assert caplog.text.count('now count as "overflow"') == 1
    publish("a")
    new_worker()
    Client(Counting).predict([0, "new"])
    publish("a")
    assert generate_latest().count(b"\nusers_total{") == 1001
    assert read("users_total", user="\ufffd\ufffd" + "a" * 126) == 1
    assert [read("users_total", user=user) for user in ("0", "overflow")] == [2, 501]


def test_models_share_a_name_unless_its_kind_differs(new_worker, caplog):
    metrics.Counter("shared", "", ["plan"]).labels("free").inc(1)
    metrics.Gauge("python_info", "The server has this name.").set(1)
    publish("a")
    new_worker()
    metrics.Counter("shared", "").inc(2)
    publish("b")
    new_worker()
    for value in (3, 4):
        metrics.Gauge("shared", "").set(value)
        publish("c")
    assert [read("shared_total", plan="free"), read("shared_total", "b")] == [1, 2]
    assert read("shared", "c") is read("python_info") is None
    assert caplog.text.count("Rename this gauge of c") == 1
    assert "Rename this gauge of a" in caplog.text


def test_a_new_version_may_change_a_metric(new_worker):
    for buckets in ([1], [1, 2]):
        metrics.Histogram("changing", "", buckets=buckets).observe(2)
        publish("a")
        new_worker()
    assert read("changing_bucket", le="2.0") == read("changing_count") == 1
    metrics.Gauge("changing", "").set(7)
    publish("a")
    assert [read("changing"), read("changing_count")] == [7, None]


def test_models_on_threads_of_one_process_keep_their_own_counts():
    counter = metrics.Counter("apart", "")
    contexts = {"a": contextvars.Context(), "b": contextvars.Context()}
    for amount, context in enumerate(contexts.values(), 1):
        context.run(recording.record_separately)
        context.run(counter.inc, amount)
    for model, context in contexts.items():
        context.run(publish, model)
    assert [read("apart_total", model) for model in contexts] == [1, 2]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_record_though_another_thread_was_recording():
    counter, is_held, is_forked = metrics.Counter("forked", ""), *(threading.Event() for _ in "ab")

    def hold():
        with recording.lock:
            is_held.set()
            is_forked.wait()

    threading.Thread(target=hold).start()
    is_held.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        counter.inc()
        os._exit(0)
    is_forked.set()
    assert os.waitpid(child, 0)[1] == 0


def test_every_cause_of_a_restart_starts_at_zero():
    PrometheusMetrics("fresh")
    for reason in (STALL, *map(exit_reason_of, [None, *range(-31, 256)])):
        assert read("surehand_restarts_total", "fresh", cause=reason.cause) == 0


def test_a_handlers_error_codes_are_bounded_and_never_displace_surehands(caplog):
    for code in [*(f"code_{n}" for n in range(150)), "ok", "model_failed", "code_0"]:
        PrometheusMetrics("coded").measure(Metric.REQUESTS_TOTAL, 1, code)
    codes = ("code_0", "code_100", "overflow", "ok", "model_failed")
    counts = [read("surehand_requests_total", "coded", code=code) for code in codes]
    assert counts == [2, None, 50, 1, 1]
    assert caplog.text.count("100 error codes") == 1
