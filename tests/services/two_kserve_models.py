"""A user's own `kserve.ModelServer` with one handler under two names. The argument is its port."""

import sys

from counting import Counting

port = int(sys.argv.pop())  # Importing kserve parses the command line.

if __name__ == "__main__":
    import kserve

    from surehand import KServeModel

    class OnLoopback(kserve.ModelServer):
        def setup_event_loop(self):
            self._rest_server.config.host = "127.0.0.1"
            super().setup_event_loop()

    models = [KServeModel(name, Counting) for name in ("first", "second")]
    OnLoopback(http_port=port, enable_grpc=False).start(models)
