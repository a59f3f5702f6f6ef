"""A handler that records each kind of metric, at every time at which a handler can."""

import os
import threading

from surehand import Handler, RequestError, metrics

IMPORTS = metrics.Counter("imports", "Imports of this file.")
WORDS = metrics.Counter("words", "Words seen.", ["word", "method"])
LEVEL = metrics.Gauge("level", "The last number.")
LENGTHS = metrics.Histogram("lengths", "Lengths of words.", buckets=[1, 4])
SIGNED = metrics.Histogram("signed", "Values under zero.", ["Hostname"], buckets=[0])
IMPORTS.inc()


class Counting(Handler):
    max_batch_size = 64

    def load(self, model_dir, device):
        LEVEL.set(-2e20)
        SIGNED.labels("a").observe(-1)

    def predict(self, words: list[str]):
        for word in words:
            if word == "die":
                os._exit(7)
            if word == "later":
                threading.Timer(0.7, WORDS.labels(word, "thread").inc).start()
            WORDS.labels(word=word, method="hook").inc()
            LENGTHS.observe(len(word))
            if word.startswith("refuse"):
                raise RequestError("refused", status=403, code=word)
        return [os.getpid()] * len(words)
