import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "runtime" / "fixtures"))

from harness import no_hang_and_no_misuse, sim  # noqa: F401
