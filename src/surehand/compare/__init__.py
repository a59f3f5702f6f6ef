"""Private. `surehand compare`, and the same comparison before `--watch` swaps a version in."""
