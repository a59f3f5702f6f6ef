from surehand.core.engine.loading import *  # noqa: F403  # REEXPORT
