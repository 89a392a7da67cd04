"""A plain reference loop for every operator, and the conformance kit that is built on them.

`check` runs one operator on a place and compares it with its loop in `hal.testing.reference`:

>>> from hal.testing import Batch, check
>>> check("cpu", "sequence_pool", Batch(np.arange(3), [[0, 2, 2, 3]]), "sum").tolist()
[1, 0, 2]

`hal check PLACE` runs the whole kit. To run it among a plugin's own tests, see
`hal.testing.conformance`, which needs pytest (the extra `test`).
"""

from hal.testing import reference
from hal.testing.batch import Batch
from hal.testing.comparison import check

__all__ = ["Batch", "check", "reference"]
