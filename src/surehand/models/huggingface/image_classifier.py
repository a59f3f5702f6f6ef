from surehand.models.huggingface.classifiers import ImageClassifier as ImageClassifier  # REEXPORT
