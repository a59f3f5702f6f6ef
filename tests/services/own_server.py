"""A user's own `kserve.ModelServer`. Arguments: HTTP port, gRPC port, workers, file of loads.

Beside the probe it serves a handler that streams, as `words`.
"""

import sys

from probe import Probe

from surehand import StreamHandler


class Words(StreamHandler):
    def stream(self, text: str):
        yield from text.split()


if __name__ == "__main__":
    http_port, grpc_port, workers = map(int, sys.argv[1:4])
    loads = sys.argv[4]
    del sys.argv[1:]

    import grpc
    import kserve

    from surehand import KServeModel

    class OnLoopback(kserve.ModelServer):
        """KServe listens on every interface, and has no setting for it."""

        def setup_event_loop(self):
            rest = self._rest_server or self._rest_multiprocess_server._rest_server
            rest.config.host = "127.0.0.1"
            super().setup_event_loop()

    add_port = grpc.aio._server.Server.add_insecure_port
    grpc.aio._server.Server.add_insecure_port = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )
    model = KServeModel(
        "model", Probe, options={"loads": loads}, max_items=5000, max_body_bytes="20MB"
    )
    models = [model, KServeModel("words", Words)]
    OnLoopback(http_port=http_port, grpc_port=grpc_port, workers=workers).start(models)
