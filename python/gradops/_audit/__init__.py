"""audit(). A torch function mode records each call, and hooks on its autograd nodes check the gradients."""

from gradops._audit.scope import audit

__all__ = ["audit"]
