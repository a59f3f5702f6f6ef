"""Private. `surehand check`: read the files, work out what TorchServe does, apply the rules."""
