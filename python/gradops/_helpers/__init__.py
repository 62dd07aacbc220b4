"""Public functions that are no ops."""
