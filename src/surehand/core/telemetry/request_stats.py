from surehand.core.telemetry import *  # noqa: F403  # REEXPORT
