"""The Python wrappers of the ops, with type hints and docstrings."""
