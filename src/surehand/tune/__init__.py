"""Private. `surehand tune`: the fastest settings whose answers still agree."""
