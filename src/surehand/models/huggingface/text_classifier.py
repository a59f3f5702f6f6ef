from surehand.models.huggingface.classifiers import TextClassifier as TextClassifier  # REEXPORT
