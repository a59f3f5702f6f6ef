from surehand.models.keras_model import KerasModel as KerasModel  # REEXPORT
