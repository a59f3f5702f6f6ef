"""A handler's own metrics, in the metrics log of Multi Model Server."""

import re
from pathlib import Path

import psutil

from support.counting import COUNTING, ESCAPED_FORGERY, FORGERY
from support.mms import BASE_SUREHAND, stock_mms
from support.servers import pack


def test_the_server_parses_and_logs_each_value(tmp_path):
    with stock_mms(pack(COUNTING, tmp_path, command=BASE_SUREHAND)) as server:
        log = Path(psutil.Process(server.process.pid).cwd(), "logs/model_metrics.log")

        def total(name, labels=""):
            line = rf"{name}\.\w+:(\S+)\|#model:model{re.escape(labels)}\|"
            return sum(map(float, re.findall(line, log.read_text())))

        server.predict(["a"] * 100 + [FORGERY])
        # The server logs the lines one at a time, so each value is waited for.
        expected = {
            ("lengths_count", ""): 101,
            ("lengths_bucket", ",le:1.0"): 100,
            ("words_total", ",word:a,method:hook"): 100,
            ("words_total", f",word:{ESCAPED_FORGERY},method:hook"): 1,
        }
        server.wait_for(lambda: {key: total(*key) for key in expected} == expected, "the values")
        server.wait_for(lambda: total("level") <= -2e20, "the gauge")
