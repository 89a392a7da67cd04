"""The programs of `hal.ir` as C, in the terms that source/state.cl describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hal.plugin import ir
from hal.tiles.elements import WORD, DType, c_type

_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_SYMBOLS = {"div": "/", "and": "&", "or": "|", "shr": ">>", "lt": "<", "le": "<="}
_SYMBOLS |= {"eq": "==", "ne": "!=", "xor": "^", "quotient": "/", **_WRAPPING}
_OF_FLOATS = {"max": "GREATER", "min": "LESSER", "quick_max": "FMAX", "quick_min": "MIN"}
_OF_FLOATS |= {"quick_div": "DIVIDE", "sqrt": "SQRT", "exp": "EXP", "log": "LOG"}
_OF_FLOATS |= {"quick_inverse": "INVERSE"}


def type_of(dtype: DType) -> str:
    return "bool" if dtype.kind == "b" else c_type(dtype)


def _literal(number: Any, dtype: DType) -> str:
    if dtype.kind != "f":
        return f"{number % 2**64:#x}UL"
    words = {"inf": "INFINITE", "-inf": "-INFINITE", "nan": "NOT_A_NUMBER"}
    return words.get(repr(number), repr(number) + "f" * (dtype.itemsize == 4))


class _Body:
    """A function's statements. An input is the variable of its name, unless `known` has it."""

    def __init__(self, known: Mapping[Any, str]) -> None:
        self.known: dict[Any, str] = dict(known)
        self.lines: list[str] = []

    def __call__(self, expr: ir.Expr) -> str:
        return ir.evaluate(expr, self.known, self._step)

    def assign(self, targets: Iterable[str], exprs: Iterable[ir.Expr]) -> str:
        """All the statements. Every value is worked out before the first is stored."""
        stores = [f"{to} = {self(expr)};" for to, expr in zip(targets, exprs, strict=False)]
        return "".join(f"    {line}\n" for line in (*self.lines, *stores))

    def _step(self, expr: ir.Expr, *args: str) -> str:
        op, kind, name = expr.op, type_of(expr.dtype), f"t{len(self.lines)}"
        if op == "input":
            return str(expr.detail)
        if op == "constant":
            return f"({kind})({_literal(expr.detail, expr.dtype)})"
        if op == "view":
            source = type_of(expr.args[0].dtype)
            self.lines.append(f"union {{ {source} from; {kind} to; }} {name} = {{{args[0]}}};")
            return f"{name}.to"
        self.lines.append(f"{kind} {name} = ({kind})({operation(op, expr.dtype, args)});")
        return name


def operation(op: str, dtype: DType, args: Sequence[str]) -> str:
    """An expression that is still to be cast to `dtype`."""
    if op in ("astype", "fold"):  # a fold that is not known is that of a single row
        return args[0]
    if op == "where":
        return "{} ? {} : {}".format(*args)
    if op in _WRAPPING and dtype.kind != "f":
        unsigned = f"(u{8 * max(dtype.itemsize, 4)})"
        return f"{unsigned}{args[0]} {_SYMBOLS[op]} {unsigned}{args[1]}"
    if op in _SYMBOLS:
        return f"{args[0]} {_SYMBOLS[op]} {args[1]}"
    return f"{_OF_FLOATS[op] if dtype.kind == 'f' else op[-3:].upper()}({', '.join(args)})"


def size_of(parts: Sequence[ir.Expr]) -> int:
    """The bytes of their struct: a power of two, so that vectors of it move as words."""
    fields = np.dtype([("", part.dtype) for part in parts], align=True)
    return 1 << (fields.itemsize - 1).bit_length()


def _struct(name: str, parts: Sequence[ir.Expr]) -> str:
    fields = "".join(f"    {type_of(part.dtype)} s{i};\n" for i, part in enumerate(parts))
    used = np.dtype([("", part.dtype) for part in parts], align=True).itemsize
    if spare := size_of(parts) - used:
        fields += f"    u8 spare[{spare}];\n"
    return f"typedef struct ALIGNED({min(size_of(parts), WORD)}) {{\n{fields}}} {name};\n"


def _fields(struct: str, keys: Iterable[Any]) -> dict[Any, str]:
    return {key: f"{struct}s{i}" for i, key in enumerate(keys)}


def _state(struct: str, prefix: str, program: ir.Program) -> dict[Any, str]:
    return _fields(struct, (f"{prefix}{i}" for i in range(len(program.lift))))


def _making(struct: str, head: str, parts: Sequence[ir.Expr], known: Mapping[Any, str]) -> str:
    body = _Body(known).assign((f"made.s{i}" for i in range(len(parts))), parts)
    return f"INLINE {struct} {head} {{\n    {struct} made;\n{body}    return made;\n}}\n"


def reduction(program: ir.Program) -> str:
    """State, and the functions that make and merge states."""
    pair = _state("a.", "a", program) | _state("b.", "b", program)
    single = {"some": "x", "size": "1", "position": "0"}
    return "".join(
        [
            _struct("State", program.lift),
            _making("State", "nothing(void)", program.start, {}),
            _making("State", "lift(ACC x, i64 top)", program.lift, single),
            _making(
                "State", "merge(State a, State b)", program.combine(program.state_dtypes), pair
            ),
            _block(program),
        ]
    )


def _block(program: ir.Program) -> str:
    """Block, which holds each fold, and each part of a term that is the same for all rows."""
    held: dict[Any, str] = {name: f"b->{name}" for name in ("some", "size", "top")}
    fields = prepare = look = ""
    for number, folds in enumerate(program.looks):
        terms, starts = zip(*(fold.args for fold in folds), strict=True)
        fixed = [part for part in ir.invariants(terms) if part.key not in held]
        names = {part: f"s{len(held) + i}" for i, part in enumerate([*folds, *fixed])}
        fields += "".join(f"    {type_of(part.dtype)} {name};\n" for part, name in names.items())
        targets = [f"b->{name}" for name in names.values()]
        prepare += (
            f"  if (look == {number}) {{\n{_Body(held).assign(targets, [*starts, *fixed])}  }}\n"
        )
        held |= zip(names, targets, strict=True)
        body, steps = _Body(held), [ir.Expr(f.detail, f.dtype, (f.args[0], f)) for f in folds]
        stores = body.assign(["term", *targets], [terms[0].astype(program.dtype), *steps])
        look += f"  if (look == {number}) {{\n{stores}  }}\n"
    (first, *others), peak = program.looks[0], ""
    if first.detail == "quick_max" and first.args[0].detail == "x" and not others:
        peak = f"#define PEAK {held[first].removeprefix('b->')}\n"
    return (
        f"#define LOOKS {len(program.looks)}\n{peak}"
        f"typedef struct {{\n    i64 top;\n    ACC some;\n    int size;\n{fields}}} Block;\n"
        f"INLINE void begin_look(Block* b, int look) {{\n{prepare}}}\n"
        "INLINE ACC look_at(Block* b, int look, ACC x, int position) {\n"
        f"  ACC term = 0;\n{look}  return term;\n}}\n"
        + _making("State", "state_of(Block* b)", program.lift, held)
    )


def result(program: ir.Program, parts: Sequence[ir.Expr]) -> str:
    """Result, which has these parts, and `finish`, which makes it of a sequence's state."""
    head = "finish(State state, REAL length, REAL correction)"
    return _struct("Result", parts) + _making("Result", head, parts, _state("state.", "s", program))


def saved(program: ir.Program) -> list[ir.Expr]:
    """What a gradient needs of a sequence's state."""
    varying = ("x", "row", "grad", "first_row", "last_row", "winner")
    return ir.invariants(program.outputs, varying) if program.lift else []


def rule(program: ir.Program) -> str:
    """`gradient_of`, for one element."""
    parts = saved(program)
    body = _Body(_fields("saved.", (part.key for part in parts))).assign(["grad"], program.outputs)
    return (_struct("Result", parts) if parts else "typedef int Result;\n") + (
        "INLINE ACC gradient_of(Result saved, ACC length, ACC correction, ACC grad, ACC x,\n"
        "                       i64 row, i64 first_row, i64 last_row, i64 winner) {\n"
        f"{body}    return grad;\n}}\n"
    )


def scan(program: ir.Scan) -> str:
    """What source/running.cl needs of a mode."""
    names = range(len(program.start))
    state, a, b = (
        _fields(f"{struct}.", (f"{prefix}{i}" for i in names))
        for struct, prefix in (("state", "s"), ("a", "a"), ("b", "b"))
    )
    row = "State state, ACC x, ACC factor, i64 row"
    return "".join(
        [
            _struct("State", program.start),
            _struct("Result", program.outputs),
            _making("State", "start(ACC initial)", program.start, {}),
            _making("State", f"step_on({row})", program.step, state),
            _making("State", f"advance({row})", program.advance, state),
            _making("State", "merge(State a, State b)", program.combine, a | b),
            _making("Result", "finish(State state, ACC x)", program.outputs, state),
        ]
    )
