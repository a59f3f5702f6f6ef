"""Private. Where a model runs: its device, its threads and its memory."""
