"""How a reduction cuts its input into tiles, and the macros that tell the source so."""

from __future__ import annotations

from collections.abc import Sequence

from hal.plugin import ir
from hal.tiles import rendering
from hal.tiles.device import Device, Launch
from hal.tiles.elements import WORD, DType, alignment, element_macros

_MOST_ROWS = 8192
_TALL_BYTES = 32 << 10


class Geometry:
    """For rows of `width` elements that allow accesses of `aligned` bytes."""

    def __init__(
        self,
        device: Device,
        dtype: DType,
        width: int,
        aligned: int,
        program: ir.Program,
        *,
        source: str = "DENSE",
        scaled: bool = False,
        flat: bool = False,
        stretch: int = 1,
    ) -> None:
        """`stretch` widens the slices, and the groups with them."""
        self.device = device
        tuning, state = device.tuning, rendering.size_of(program.lift)
        staged = program.dtype.itemsize if scaled else dtype.itemsize
        # A vector's states must stay in registers.
        widest = min(
            alignment(aligned | width * dtype.itemsize) // dtype.itemsize, 64 // state or 1
        )
        self.vector = min(widest, WORD // staged)
        self.group = min(tuning.reduce_group * stretch, device.group_limit)
        self.width = width // self.vector
        self.states_bytes = state * self.vector
        self.cut_bytes = 2 * self.width * self.states_bytes  # that a tile leaves to be joined
        cell = staged * self.vector

        # A tile leaves two states a column, so it must be tall for scratch memory to be small.
        least_rows = 256 if state > 2 * dtype.itemsize else 128
        columns = tuning.slice_bytes * stretch * 128 // least_rows // cell
        if self.width % columns:
            columns *= 2  # slices will straddle cache lines, which costs wide ones less
        per_cell = cell + self.states_bytes / 4  # with the totals above it
        fitting = int((device.local_bytes - 4096) / per_cell)
        columns = max(min(columns, self.group, fitting // least_rows), 1)
        # Plain rows of whole cache lines get a taller tile, which leaves half the states to join.
        plain = source == "DENSE" and not scaled
        roomy = device.local_bytes >= 48 << 10 and self.group >= 8
        if tall := plain and roomy and cell == WORD and (self.width == 4 or not self.width % 8):
            columns = min(self.width, 8)
            least_rows = _TALL_BYTES // WORD // columns
        self.slices = -(-self.width // columns)
        self.columns = -(-self.width // self.slices)
        cells = min(tuning.reduce_bytes // cell, fitting)
        rows = 1 << (max(cells // self.columns, 1).bit_length() - 1)
        self.rows = min(max(rows, least_rows), _MOST_ROWS)

        # Vectors of large states are slow to merge, so only short sequences get them.
        by_element = state >= 4 * max(program.dtype.itemsize, 4) and self.vector > 1
        # The merges themselves are slow too: with states of 16 bytes, blocks of 32 rows are best.
        few_merges = by_element and state == WORD and self.rows <= 512
        self.join_vector = 2 if few_merges else 1 if by_element else self.vector
        few_merges |= width == 1 and not program.simple  # one work-item makes all of a range's
        fan = 32 if few_merges and state == WORD else 16 if tall or self.rows > 512 else 8
        self.join_width = width // self.join_vector
        # The fewer columns a group joins, the more of its work-items share a long sequence.
        join_columns = 1 if self.join_width <= 4 else max(WORD // (state * self.join_vector), 2)
        self.join_columns = min(join_columns, device.group_limit)
        self._join_lanes = device.group_limit // self.join_columns
        self.join_slices = -(-self.join_width // self.join_columns)
        self._tile_states, self._join_states = (
            {
                **element_macros(dtype, program.dtype, vector),
                "STATES_ALIGNMENT": min(state * vector, WORD),
                "ROWS": self.rows,
            }
            for vector in (self.vector, self.join_vector)
        )
        used = self.rows * self.columns * (cell + self.states_bytes / 4)
        self.room = int(device.local_bytes - used - self.group * self.states_bytes - 4096)
        """The local memory that is left beside the states of source/across.cl."""
        if tall:  # its few totals leave just enough
            self.room = 0
        # In source/across.cl, a work-item takes its rows of a tile as one block, which has a limit.
        share = -(-self.rows // (self.group // self.columns))
        self._must_join = self.room < 0 or share > (program.most_rows or share)
        short = fan if few_merges else 2 * fan
        self.short = short if plain and program.simple else 0
        """Sequences of up to so many rows need no join; 0 if that could change their bits."""
        self._reducer = rendering.reduction(program)
        whole_rows = (flat or plain) and self.slices == 1
        self._tile_macros = {
            "SOURCE": source,
            "SCALED": scaled,
            "SIMPLE": program.simple,
            "BY_ELEMENT": by_element,
            "CELL_BYTES": cell,
            "COLUMNS": self.columns,
            "FAN": fan,
            "SHORT": short,
            "ROOMY": self.room >= 0,
            "FEW_MERGES": few_merges,
            "FLAT": whole_rows and aligned == WORD and cell < WORD,
        }

    def needs_join(self, tiles: int, sequences: int, most: int) -> bool:
        """Or else source/across.cl may serve, which could take the time of all `tiles` in a row."""
        return tiles > min(most, sequences) or self._must_join

    def tile_kernel(
        self, name: str, parts: Sequence[str], before: Sequence[str] = (), /, **macros: object
    ) -> Launch:
        macros = {
            "ID": "i64",
            "HEADS": 1,
            "SKIPS": False,
            "UNJOINED": False,
            "ALL_SHORT": False,
            **self._tile_states,
            **self._tile_macros,
            **macros,
        }
        parts = [*before, self._reducer, "state", "tile", "across", *parts]
        return self.device.kernel(name, parts, self.group, **macros)

    def join_kernel(self, parts: Sequence[str], **macros: object) -> Launch:
        macros = {"JOIN_COLUMNS": self.join_columns, **self._join_states, **macros}
        parts = [self._reducer, "state", *parts, "join"]
        return self.device.kernel("join_tiles", parts, self.device.group_limit, **macros)

    def join_groups(self, tiles: int) -> int:
        return -(-tiles // self._join_lanes) * self.join_slices
