"""patch(). The routing is in C++. Python keeps the settings, and patches what never reaches the dispatcher."""

from gradops._patch.scope import patch

__all__ = ["patch"]
