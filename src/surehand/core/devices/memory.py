from surehand.core.devices.resources import *  # noqa: F403  # REEXPORT
