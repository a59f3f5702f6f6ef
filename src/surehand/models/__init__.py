"""Private. The ready-made handlers, which the top-level package exports.

`catalog` picks one for a model folder. docs/architecture.md has the steps for adding a handler.

Users subclass these handlers, and every undocumented attribute name belongs to them. So give a
released handler no new method or attribute, even a private one: write a module-level function.
"""
