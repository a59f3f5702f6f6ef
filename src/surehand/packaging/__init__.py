"""Private. `surehand pack`: choosing the files, building the archive and trying it."""
