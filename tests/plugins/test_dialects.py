"""The dialects beside the kit's source, in the branches that only a GPU's compiler takes too."""

import re
from importlib.resources import files

import pytest

DEFINED = re.compile(r"^(?:#define |(?:template <[^>]*> )?INLINE \w+ )([a-z]\w*)\(?", re.MULTILINE)


@pytest.mark.parametrize(
    "package, name", [("hal_cupy", "dialect.cu"), ("hal_opencl", "dialect.cl")]
)
def test_a_dialect_defines_no_helper_that_the_kit_defines(package, name):
    own = set(DEFINED.findall((files(package) / "kernels" / name).read_text()))
    parts = [*(files("hal.tiles") / "source").iterdir(), files("hal.tiles") / "python/support.cl"]
    kit = {found for part in parts for found in DEFINED.findall(part.read_text())}
    assert "half_to_float" in own and "times_float" in kit
    assert not own & kit
