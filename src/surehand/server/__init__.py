"""Private. The KServe host. Workers import this package too, so this file imports nothing."""
