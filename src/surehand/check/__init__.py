"""Private. `surehand check`: read the files, work out what TorchServe does, apply the rules.

`linter.check_path` runs a check. `context` loads the files, `rules` finds the faults (it also says
how to add a rule), `autofix` implements `--fix`, and `report` prints the result.
"""
