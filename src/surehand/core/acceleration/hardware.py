from surehand.core.acceleration.backends import unsupported_reason  # REEXPORT

obstacle = unsupported_reason  # REEXPORT
