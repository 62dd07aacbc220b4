"""patch(). The routing itself is in C++: Python keeps the settings, and reaches what the dispatcher does not see."""

from gradops._patch.scope import patch

__all__ = ["patch"]
