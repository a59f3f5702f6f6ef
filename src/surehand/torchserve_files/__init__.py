"""Private. TorchServe's files, read as TorchServe reads them. No handler is run here.

| File              | Reader                     | Writer                                |
|-------------------|----------------------------|---------------------------------------|
| config.properties | `properties`               | `generator.properties`                |
| model-config.yaml | `model_yaml`               | `generator.model_keys`                |
| the manifest      | `manifest`                 | torch-model-archiver                  |
| an archive        | `archive`, over `members`  | torch-model-archiver                  |
| a model store     | `store`                    |                                       |

`keys` and `defaults` hold TorchServe's keys and their defaults. `startup` works out which models
TorchServe would load from these files, and with which settings.
"""
