from support.stub_torch import without_torch  # noqa: F401
