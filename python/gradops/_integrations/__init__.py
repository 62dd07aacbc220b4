"""The rules that let other parts of torch run the ops."""
