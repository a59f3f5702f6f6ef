"""Text generation beside transformers serve, LitServe and llama.cpp. See docs/benchmarks.md."""

import benchmarks.compare  # noqa: F401  It puts `support.servers` on the path.
