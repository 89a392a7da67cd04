"""The lock under which Numba is imported and compiles.

A fork waits for it. Otherwise a child could inherit a half-imported Numba, or its compiler lock
held by a thread that the child does not have.
"""

# The hook registered last runs first. That of logging takes a lock that the compiler needs, so it
# must be registered before this one, and not when Numba is imported.
import logging  # noqa: F401
import os
import threading

compiling = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )
