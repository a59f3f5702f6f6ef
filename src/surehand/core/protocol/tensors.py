from surehand.core.protocol.v2 import *  # noqa: F403  # REEXPORT
