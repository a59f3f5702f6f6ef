"""Private. The ready-made handlers, which the top-level package exports.

To add a handler:

1. Write its class in the module of its library, or in a new module here. Subclass `base.ReadyMade`,
   or a closer base: `huggingface.text` has those for text models, and `arrays.ArrayModel` is for
   tensors. Import the library inside `load`, with `base.require`.
2. In `catalog.py`, add a row to `CATALOG`, and make a `recognise_*` function return the class's
   name for the folders that it serves. For a transformers task, that is a row in
   `_HANDLER_BY_TASK`.
3. Export the class from `surehand/__init__.py`. If its library is new, add an extra to
   `pyproject.toml`.
4. Add an example subclass to `handlers/`, tests to `tests/models/`, and a section to the docs.

Users subclass these handlers, and every undocumented attribute name belongs to them. So give a
released handler no new method or attribute, even a private one: write a module-level function.
"""
