"""The base classes: config, module, state, loss, and the registry of families."""
