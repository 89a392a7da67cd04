"""Run Python with these arguments, and with this checkout on its path if hal is not installed.

Plugins are found through a distribution's entry points, so those are written under build/.
The environment itself is left as it is.
"""

import os
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def describe_checkout(project):
    folder = ROOT / "build" / "metadata" / f"{project['name']}-0.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 0\n"
    )
    (folder / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in points.items())
            for group, points in project["entry-points"].items()
        )
    )
    return [ROOT, ROOT / "backends", folder.parent]


if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if not any(metadata.distributions(name=project["name"])):
        paths = [*describe_checkout(project), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
