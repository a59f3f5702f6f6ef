"""`SklearnModel`, the handler for scikit-learn, XGBoost and LightGBM models."""
