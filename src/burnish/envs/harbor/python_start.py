"""The `sitecustomize` of a task's tests, which run with PYTHONSAFEPATH.

It puts the script's folder, or the working folder, last on the path and not first. The agent's
modules can still be imported, but its `pytest.py` or `json.py` cannot stand in for the real one.
"""

import os
import sys

if __name__ == "sitecustomize" and getattr(sys.flags, "safe_path", False):
    script = os.path.realpath(sys.argv[0])
    is_script = sys.argv[0] not in ("", "-", "-c", "-m")
    sys.path.append(os.path.dirname(script) if is_script else "")  # noqa: PTH120 (for its speed)
