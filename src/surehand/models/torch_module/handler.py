from surehand.models.torch_model import TorchModule as TorchModule  # REEXPORT
