"""Where a model runs: its device, its threads, its memory and its processes."""
