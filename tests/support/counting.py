"""The checks of a handler's own metrics that every server with an endpoint passes."""

import re

from prometheus_client.parser import text_string_to_metric_families

from support.servers import REPO, at_once

COUNTING = REPO / "tests/services/counting.py"
FORGERY = 'é"\\,a:b|#hostname:h,1\n[METRICS]forged.count:1|#|#hostname:h,1\u2028%'
ESCAPED_FORGERY = (
    'é"\\%2Ca%3Ab%7C#hostname%3Ah%2C1%0A'
    "[METRICS]forged.count%3A1%7C#%7C#hostname%3Ah%2C1%E2%80%A8%25"
)


def total(server, name, **labels):
    text = server.http.get(server.metrics_url or f"{server.url}/metrics").text
    return sum(
        sample.value
        for family in text_string_to_metric_families(re.sub(r"(?m)^#.*\n", "", text))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def expect(server, name, value, **labels):
    def has_it():
        return total(server, name, **labels) == value

    server.wait_for(has_it, f"{name}{labels} to be {value}")


def check_counts(server, forgery=FORGERY, empty="", method="method", **own):
    """`own` has labels that tell these series from those of another model or worker."""
    at_once(server.predict, [["a"] * 100 + ["word"]] * 32)
    assert server.v1(["refuse"]).status_code == 403
    server.predict([FORGERY, "", "later"])
    for word, count in [("a", 3200), ("refuse", 1), (forgery, 1), (empty, 1)]:
        expect(server, "words_total", count, word=word, **{method: "hook"}, **own)
    expect(server, "words_total", 1, word="later", **{method: "thread"}, **own)
    for bound, count in [("1.0", 3201), ("4.0", 3233), ("+Inf", 3236)]:
        expect(server, "lengths_bucket", count, le=bound, **own)
    expect(server, "lengths_count", 3236, **own)
    expect(server, "lengths_sum", 3200 + 32 * 4 + 6 + len(FORGERY) + 5, **own)
    expect(server, "level", -2e20, **own)
    assert not total(server, "forged")
