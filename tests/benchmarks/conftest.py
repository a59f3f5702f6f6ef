from importlib.util import find_spec

# These need the benchmarks' own environment: `make test-bench`.
collect_ignore_glob = [] if find_spec("litserve") else ["test_*.py"]
