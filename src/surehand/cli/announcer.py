"""The former name of `progress.StartupProgress`."""

from surehand.cli.progress import StartupProgress as Announcer

__all__ = ["Announcer"]
