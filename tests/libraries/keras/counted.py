"""A Keras handler that leaves a trail in the folder $TRAIL, and can be held inside `predict`.

Run as a script, it serves under a stock `kserve.ModelServer`: counted.py MODEL_DIR PORT
"""

import os
import sys
import time
from pathlib import Path

from surehand import KerasModel


def note(name, value):
    with Path(os.environ["TRAIL"], name).open("a") as file:
        print(value, file=file)


class Counted(KerasModel):
    def load(self, model_dir, device):
        note("loads", os.getpid())
        return super().load(model_dir, device)

    def predict(self, batch, hold: bool = False):
        note("chunks", len(batch))
        if hold:
            note("held", os.getpid())
            while not Path(os.environ["TRAIL"], "release").exists():
                time.sleep(0.01)
        return super().predict(batch)


if __name__ == "__main__":
    import kserve

    from surehand import KServeModel

    class OnLoopback(kserve.ModelServer):
        def setup_event_loop(self):
            self._rest_multiprocess_server._rest_server.config.host = "127.0.0.1"
            super().setup_event_loop()

    server = OnLoopback(http_port=int(sys.argv[2]), workers=2, enable_grpc=False)
    server.start([KServeModel("model", Counted, sys.argv[1])])
