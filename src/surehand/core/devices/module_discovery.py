from surehand.core.devices.placement import *  # noqa: F403  # REEXPORT
