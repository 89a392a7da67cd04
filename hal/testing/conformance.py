"""The conformance kit: what every backend must do, as pytest tests.

`hal check PLACE` runs it. To run it among a plugin's own tests, subclass it in a test file:

    from hal.testing.conformance import Conformance

    class TestMyDevice(Conformance):
        place_name = "mydevice:0"
        expected_failures = {"test_softmax*-float16*": "exp is too coarse in half precision"}

Each key is a test's name, in which `*` stands for any text. A test that is listed must fail.
A missing device skips every test, and a broken plugin fails them. An optional feature that the
backend lacks skips its tests. A test that used the CPU's kernels passes, with the user property
"fallback"; under HAL_FALLBACK=error it fails. Override `driver_base_ptr` to have base pointers
compared with the driver's own word, and `doubling_source` if the backend compiles a language
other than CUDA C++, HIP or OpenCL C.
"""

import pytest

pytest.register_assert_rewrite("hal.testing.suite")

from hal.testing import suite  # noqa: E402

__all__ = ["Conformance"]


class Conformance(*reversed(suite.FEATURES)):  # type: ignore[misc]  # pytest begins at the last
    """Every test of the kit. Name a subclass `Test...`, and set its `place_name`."""
