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
        server.wait_for(lambda: total("lengths_count") == 101, "the values")
        assert total("words_total", ",word:a,method:hook") == 100
        assert total("lengths_bucket", ",le:1.0") == 100
        assert total("words_total", f",word:{ESCAPED_FORGERY},method:hook") == 1
        assert total("level") <= -2e20
