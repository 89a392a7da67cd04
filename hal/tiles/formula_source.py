"""A formula as C, in the terms that source/formula.cl describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from hal.plugin import ir
from hal.tiles.elements import WORD, c_type
from hal.tiles.rendering import operation, type_of

_LOOKUP_BYTES = 4096  # of local memory


def batch(formula: ir.Formula) -> int:
    """The vectors that a work-item loads before it stores any. A long formula has enough to do."""
    return 4 if len(formula.steps) <= 64 else 1


def lookups(formula: ir.Formula, rows: int, sharers: int, room: int) -> list[int]:
    """The steps that find a wide row by ids, if a group should take them once for all `sharers`.

    It has so many `rows`, and `room` in local memory.
    """
    steps, by_column = formula.steps, _by_column(formula)
    named = {steps[i].args[0] for i in by_column if steps[i].op == "load"} - by_column
    found = [i for i in sorted(named) if any(steps[j].op == "load" for j in _leading(formula, [i]))]
    return found if sharers >= 4 and 8 * rows * len(found) <= min(room, _LOOKUP_BYTES) else []


def is_scattered(formula: ir.Formula) -> bool:
    """Whether it follows ids to further ids, which each slice of a row would pay for again."""
    steps, narrow = formula.steps, set(range(len(formula.steps))) - _by_column(formula)
    loads = {i for i in narrow if steps[i].op == "load"}
    return any(loads.intersection(_leading(formula, steps[i].args)) for i in loads)


def _by_column(formula: ir.Formula) -> set[int]:
    """The steps whose value may differ within a row."""
    found: set[int] = set()
    for number, step in enumerate(formula.steps):
        wide = step.op == "load" and any(stride for _, stride in step.detail.columns.axes)
        if wide or step.op == "column" or found.intersection(step.args):
            found.add(number)
    return found


def _leading(formula: ir.Formula, ends: Iterable[int], known: Sequence[int] = ()) -> list[int]:
    """These steps and what leads to them, in order, but for what only leads to `known` ones."""
    needed = set(ends)
    for number in reversed(range(len(formula.steps))):
        if number in needed and number not in known:
            needed.update(formula.steps[number].args)
    return sorted(needed)


def render(
    formula: ir.Formula, aligned: bool, functions: Mapping[str, int], found: Sequence[int] = ()
) -> str:
    """With these functions, each for so many elements. `aligned` tensors start at whole words.

    `found` is from `lookups`.
    """
    tensors = [(f"tensor{i}", c_type(dtype)) for i, dtype in enumerate(formula.tensors)]
    scalars = [f"scalar{i}" for i in range(formula.scalars)]
    fields = [f"GLOBAL const {kind}* {name}" for name, kind in tensors]
    fields += [f"i64 {name}" for name in (*scalars, "unused")]
    fields += ["LOCAL i64* found"] * bool(found)
    given = [*(f"AT(const {kind}, {name})" for name, kind in tensors), *scalars, "0"]
    moved = "in.found += i * LOOKUPS; " if found else ""
    return (
        f"#define MORE_TENSORS {''.join(f'IN({name}), ' for name, _ in tensors)}\n"
        f"#define MORE_SCALARS {''.join(f', i64 {name}' for name in scalars)}\n"
        f"#define INPUTS {{{', '.join(given)}}}\n"
        f"#define Value {c_type(formula.steps[-1].dtype)}\n"
        f"#define LOOKUPS {len(found)}\n"
        f"typedef struct {{ {'; '.join(fields)}; }} Inputs;\n"
        + (_Function(formula, aligned, 1).finding(found) if found else "")
        + f"INLINE Inputs looking_at(Inputs in, u32 i) {{ {moved}return in; }}\n"
        + "".join(_Function(formula, aligned, n).text(name, found) for name, n in functions.items())
    )


class _Function:
    """What all its elements share stands before the loop over them, as do the loads of words."""

    def __init__(self, formula: ir.Formula, aligned: bool, lanes: int) -> None:
        self.formula, self.aligned, self.lanes = formula, aligned, lanes
        self.shared: list[str] = []
        self.own: list[str] = []
        self.varies: set[str] = set()

    def finding(self, found: Sequence[int]) -> str:
        """`look_up`, which also starts fetching the rows, from `column` on."""
        steps = self.formula.steps
        for number in _leading(self.formula, found):
            self._add(f"t{number}", steps[number])
        lines = [*self.shared, *self.own, *(f"in.found[{j}] = t{i};" for j, i in enumerate(found))]
        rows = {i: "row" for i, step in enumerate(steps) if step.op == "row"}
        rows |= {i: f"t{i}" for i in found}
        for step in steps:
            if step.op == "load" and step.args[0] in rows:
                tensor, width, columns, clamped = step.detail
                if columns.axes and not clamped:
                    first = f"{rows[step.args[0]]} * {width} + {_offset(columns, 'column')}"
                    lines.append(f"PREFETCH(in.tensor{tensor} + {first});")
        head = "INLINE void look_up(Inputs in, BadId* bad, i64 row, i64 column) {\n"
        return head + "".join(f"    {line}\n" for line in lines) + "}\n"

    def text(self, name: str, found: Sequence[int]) -> str:
        last = len(self.formula.steps) - 1
        for number in _leading(self.formula, [last], found):
            if number in found:
                self.shared.append(f"i64 t{number} = in.found[{found.index(number)}];")
            else:
                self._add(f"t{number}", self.formula.steps[number])
        column = "i64" if self.formula.flat or self.formula.width >> 31 else "u32"
        return (
            f"INLINE void {name}(Inputs in, BadId* bad, i64 row, {column} column, Value* out) {{\n"
            + "".join(f"    {line}\n" for line in self.shared)
            + f"    EACH_OF(v, {self.lanes}) {{\n"
            + "".join(f"        {line}\n" for line in self.own)
            + f"        out[v] = t{last};\n    }}\n}}\n"
        )

    def _add(self, name: str, step: ir.Step) -> None:
        op, kind, args = step.op, type_of(step.dtype), [f"t{i}" for i in step.args]
        varies = not self.varies.isdisjoint(args)
        if op == "load":
            text, varies = self._load(name, step)
        elif op == "column":
            text, varies = _offset(step.detail, "(column + v)"), True
        elif op in ("scalar", "constant"):
            bits = f"in.scalar{step.detail:d}" if op == "scalar" else f"{step.detail % 2**64:#x}UL"
            text = self._pun(name, f"u{8 * step.dtype.itemsize}", bits, step, False)
        elif op == "row":
            text = "row"
        elif op == "checked":
            text = "checked_id(bad, {}, {})".format(*args)
        elif op in ("widen", "narrow"):
            half = "HALF" if step.detail.name == "float16" else "BRAIN"
            text = (f"{half}_TO_FLOAT" if op == "widen" else f"FLOAT_TO_{half}") + f"({args[0]})"
        elif op == "call":
            text = f"{step.detail}({', '.join(args)})"
        elif op == "view":
            source = type_of(self.formula.steps[step.args[0]].dtype)
            text = self._pun(name, source, args[0], step, varies)
        elif op in ("mul", "max", "min") and step.dtype.kind == "f":
            macro = f"TIMES_{kind.upper()}" if op == "mul" else f"{op.upper()}_OR_NAN"
            text = f"{macro}({', '.join(args)})"
        else:
            text = operation(op, step.dtype, args)
        (self.own if varies else self.shared).append(f"{kind} {name} = ({kind})({text});")
        self.varies.update([name] * varies)

    def _pun(self, name: str, source: str, bits: str, step: ir.Step, varies: bool) -> str:
        union = f"union {{ {source} from; {c_type(step.dtype)} to; }}"
        (self.own if varies else self.shared).append(f"{union} {name}_ = {{({source}){bits}}};")
        return f"{name}_.to"

    def _load(self, name: str, step: ir.Step) -> tuple[str, bool]:
        (tensor, width, columns, clamped), lanes = step.detail, self.lanes
        row = f"(in.tensor{tensor} + t{step.args[0]} * {width})"
        stride: int | None
        # In a flat formula, a vector may go on into the next row.
        if self.formula.is_dense(step) and (width > 1 or self.formula.flat):
            first, stride, whole = "column", 1, True
        else:
            first, strides = _offset(columns, "column"), [s for _, s in columns.axes] or [0]
            stride = strides[0] if columns.run(lanes) == lanes and not clamped else None
            stride = stride if any(strides) or clamped else 0
            whole = not any(n % lanes for n in (width, columns.first, *strides[1:]))
        if stride == 0:
            return f"{row}[{first}]", False
        nbytes = lanes * step.dtype.itemsize
        if stride == 1 and whole and self.aligned and lanes > 1:
            word, count = f"Word{min(nbytes, WORD)}", -(-nbytes // WORD)
            kind, source = c_type(step.dtype), f"((GLOBAL const {word}*)({row} + {first}))"
            self.shared += [
                f"union {{ {word} words[{count}]; {kind} e[{lanes}]; }} {name}_;",
                f"EACH_OF(k, {count}) {name}_.words[k] = {source}[k];",
            ]
            return f"{name}_.e[v]", True
        offset = f"{first} + v" if stride == 1 else _offset(columns, "(column + v)")
        return f"{row}[{f'MIN(MAX({offset}, 0), {width - 1})' if clamped else offset}]", True


def _offset(columns: ir.Columns, column: str) -> str:
    terms = [
        f" + (i64)({column} / {divisor} % {size}) * {stride}"
        for divisor, size, stride in columns.terms()
        if stride
    ]
    return f"((i64){columns.first}{''.join(terms)})"
