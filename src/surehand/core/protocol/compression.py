from surehand.core.protocol.bodies import *  # noqa: F403  # REEXPORT
