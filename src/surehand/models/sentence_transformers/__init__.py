"""The handlers for models that sentence-transformers saved, and for SetFit, which builds on it."""
