from surehand.core.schema.scalars import *  # noqa: F403  # REEXPORT
