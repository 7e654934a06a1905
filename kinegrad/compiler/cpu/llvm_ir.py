"""Write LLVM IR as text: types, constants, loops and operations, at any number of lanes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_FLOAT = {"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "div": "fdiv"}
_FLOAT |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_INTEGER = {op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")}
_INTEGER |= {"eq": "icmp eq", "ne": "icmp ne"}
_BINARY = {
    "f": _FLOAT,
    "b": _INTEGER,
    "i": _INTEGER | {"div": "sdiv", "shr": "ashr", "lt": "icmp slt", "le": "icmp sle"},
    "u": _INTEGER | {"div": "udiv", "shr": "lshr", "lt": "icmp ult", "le": "icmp ule"},
}
_FILL_WIDTH = 32  # elements


@functools.cache
def type_of(dtype: str, lanes: int = 1) -> str:
    scalar = {"b1": "i1", "f4": "float", "f8": "double"}.get(dtype) or f"i{8 * int(dtype[1])}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@functools.cache
def binary_prefix(op: str, dtype: str, lanes: int) -> str | None:
    """What comes before the two operands, if `op` is a plain instruction of this type."""
    instruction = _BINARY[dtype[0]].get(op)
    return instruction and f"{instruction} {type_of(dtype, lanes)}"


def mangled(dtype: str, lanes: int) -> str:
    """The suffix that an intrinsic takes for this type."""
    scalar = f"f{8 * int(dtype[1])}" if dtype[0] == "f" else type_of(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal(value: Any, dtype: str, lanes: int = 1) -> str:
    text = "0x" + struct.pack(">d", value).hex() if dtype[0] == "f" else str(value).lower()
    return text if lanes == 1 else f"splat ({type_of(dtype)} {text})"


def index_vector(values: Iterable[int]) -> str:
    """A constant vector of i32, with its type."""
    items = [f"i32 {value}" for value in values]
    return f"<{len(items)} x i32> <{', '.join(items)}>"


class FunctionWriter:
    """Writes the body of one function. `declarations` is an ordered set that the module shares."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self.lines = ["entry:"]
        self.block = "entry"
        self.declarations = declarations
        self.is_pinned = False  # whether it uses something that only a kernel's last module has
        self._numbers = itertools.count()

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def emit(self, text: str) -> None:
        self.lines.append(text)

    def let(self, text: str) -> str:
        """Append an instruction, and return the SSA name of its result."""
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def offset(self, pointer: str, count: int | str, element: str = "i8") -> str:
        """The address `count` elements after `pointer`."""
        if count == 0:
            return pointer
        index = f"i64 {count}" if isinstance(count, int) else f"i32 {count}"
        return self.let(f"getelementptr inbounds {element}, ptr {pointer}, {index}")

    def memcpy(self, destination: str, source: str, size: int | str) -> None:
        operands = f"ptr {destination}, ptr {source}, i64 {size}, i1 0"
        self.emit(f"call void @llvm.memcpy.p0.p0.i64({operands})")

    def fill(self, address: str, value: Any, dtype: str, count: int) -> None:
        """Write `value` to `count` elements, with wide stores."""

        def store(start: str, width: int) -> None:
            constant = f"{type_of(dtype, width)} {literal(value, dtype, width)}"
            self.emit(f"store {constant}, ptr {start}, align {dtype[1]}")

        blocks, rest = divmod(count, _FILL_WIDTH)
        if blocks:
            label, k = self.begin_loop()
            store(self.offset(address, k, f"[{_FILL_WIDTH} x {type_of(dtype)}]"), _FILL_WIDTH)
            self.end_loop(label, k, blocks)
        if rest:
            store(self.offset(address, count - rest, type_of(dtype)), rest)

    def shuffle(self, x: str, dtype: str, lanes: int, indices: Iterable[int]) -> str:
        kind = f"<{lanes} x {type_of(dtype)}>"
        if lanes == 1:
            x = self.let(f"insertelement {kind} poison, {type_of(dtype)} {x}, i32 0")
        return self.let(f"shufflevector {kind} {x}, {kind} poison, {index_vector(indices)}")

    def any_lane(self, mask: str, lanes: int, polarity: bool = True) -> str:
        """Whether some lane of `mask` equals `polarity`."""
        bits = mask if lanes == 1 else self.let(f"bitcast <{lanes} x i1> {mask} to i{lanes}")
        return self.let(f"icmp ne i{lanes} {bits}, {0 if polarity else -1}")

    def begin_if(self, condition: str) -> str:
        """Begin code that runs if `condition` holds. Returns the label after it."""
        body, done = self.name(), self.name()
        self.emit(f"br i1 {condition}, label %{body}, label %{done}")
        self.start(body)
        return done

    def end_if(self, done: str) -> None:
        self.emit(f"br label %{done}")
        self.start(done)

    @contextlib.contextmanager
    def each_distinct(self, indices: str, active: str, lanes: int) -> Iterator[tuple[str, str]]:
        """A loop over the values among the `active` lanes' indices, with the lanes that have each.

        Lanes mostly agree, and then this takes one trip.
        """
        bits, masks = f"i{lanes}", type_of("b1", lanes)
        all_active, test = self.let(f"bitcast {masks} {active} to {bits}"), self.name()
        self.emit(f"br label %{test}.before\n{test}.before:\nbr label %{test}")
        self.start(test)
        left = self.let(f"phi {bits} [{all_active}, %{test}.before], [%{test}.rest, %{test}.latch]")
        done = self.begin_if(self.let(f"icmp ne {bits} {left}, 0"))
        lane = self.let(f"call {bits} @llvm.cttz.{bits}({bits} {left}, i1 true)")
        index = self.let(f"extractelement {type_of('i4', lanes)} {indices}, {bits} {lane}")
        is_equal = self.operate(
            "eq", [indices, self.shuffle(index, "i4", 1, [0] * lanes)], "i4", lanes
        )
        mask = self.operate("and", [is_equal, active], "b1", lanes)
        yield index, mask
        served = self.let(f"bitcast {masks} {mask} to {bits}")
        self.emit(f"br label %{test}.latch\n{test}.latch:")
        self.emit(f"%{test}.rest = xor {bits} {left}, {served}\nbr label %{test}")
        self.start(done)

    def begin_loop(self) -> tuple[str, str]:
        """Begin a loop that runs at least once. Returns its label and its induction variable."""
        label = self.name()
        self.emit(f"br label %{label}.before\n{label}.before:\nbr label %{label}")
        self.start(label)
        return label, self.let(f"phi i32 [0, %{label}.before], [%{label}.next, %{label}.latch]")

    def end_loop(self, label: str, counter: str, count: int | str, condition: str = "true") -> None:
        """End that loop. It repeats up to `count` times, for as long as `condition` holds."""
        self.emit(f"br label %{label}.latch\n{label}.latch:\n%{label}.next = add i32 {counter}, 1")
        repeats = self.let(f"icmp slt i32 %{label}.next, {count}")
        repeats = repeats if condition == "true" else self.let(f"and i1 {repeats}, {condition}")
        self.emit(f"br i1 {repeats}, label %{label}, label %{label}.end")
        self.start(f"{label}.end")

    def function(self, header: str, result: str = "void") -> str:
        return "\n".join([f"define {header} #0 {{", *self.lines, f"ret {result}", "}"])

    def convert(self, x: str, source: str, target: str, lanes: int) -> str:
        source_type, target_type = type_of(source, lanes), type_of(target, lanes)
        if source_type == target_type:
            return x
        if source[0] == "f" and target[0] != "f":
            name = f"fpto{'s' if target[0] == 'i' else 'u'}i.sat"
            suffix = f"{mangled(target, lanes)}.{mangled(source, lanes)}"
            return self.let(f"call {target_type} @llvm.{name}.{suffix}({source_type} {x})")
        widens = source == "b1" or (target != "b1" and target[1] > source[1])
        if source[0] == "f":
            cast = "fpext" if widens else "fptrunc"
        elif target[0] == "f":
            cast = "sitofp" if source[0] == "i" else "uitofp"
        else:
            cast = ("sext" if source[0] == "i" else "zext") if widens else "trunc"
        return self.let(f"{cast} {source_type} {x} to {target_type}")

    def operate(self, op: str, args: Sequence[str], dtype: str, lanes: int) -> str:
        """An operation whose arguments all have the type `dtype`."""
        kind = type_of(dtype, lanes)
        if prefix := binary_prefix(op, dtype, lanes):
            return self.let(f"{prefix} {args[0]}, {args[1]}")
        if op == "neg":
            negation = "fneg {} {}" if dtype[0] == "f" else "sub {} zeroinitializer, {}"
            return self.let(negation.format(kind, args[0]))
        typed = ", ".join(f"{kind} {x}" for x in args)
        return self.let(f"call {kind} @llvm.{op}.{mangled(dtype, lanes)}({typed})")

    def library_call(self, name: str, args: Sequence[str], dtype: str, lanes: int) -> str:
        """A function of the C library, through a helper that loops over the lanes."""
        scalar, kind = type_of(dtype), type_of(dtype, lanes)
        symbol = name + ("f" if dtype == "f4" else "")
        self.declarations[f"declare {scalar} @{symbol}({', '.join([scalar] * len(args))})"] = None
        if lanes > 1:
            helper, names = FunctionWriter(self.declarations), [f"%x{k}" for k in range(len(args))]
            result = helper.let(f"alloca {kind}")
            label, lane = helper.begin_loop()
            items = [helper.let(f"extractelement {kind} {x}, i32 {lane}") for x in names]
            value = helper.library_call(name, items, dtype, 1)
            helper.emit(f"store {scalar} {value}, ptr {helper.offset(result, lane, scalar)}")
            helper.end_loop(label, lane, lanes)
            helper.emit(f"ret {kind} {helper.let(f'load {kind}, ptr {result}')}")
            symbol, parameters = f"{symbol}.lanes", ", ".join(f"{kind} {x}" for x in names)
            header = f"define internal {kind} @{symbol}({parameters}) #0 {{"
            self.declarations["\n".join([header, *helper.lines, "}"])] = None
        return self.let(f"call {kind} @{symbol}({', '.join(f'{kind} {x}' for x in args)})")

    def wrap(self, x: str, limit: float, dtype: str, lanes: int) -> str:
        """Range reduction: the same angle, at most `limit` in magnitude.

        Larger angles are rare, so they take a slow path through the C library.
        """
        kind, magnitude = type_of(dtype, lanes), self.operate("fabs", [x], dtype, lanes)
        large = self.operate("lt", [literal(limit, dtype, lanes), magnitude], dtype, lanes)
        predecessor, slow, done = self.block, self.name(), self.name()
        self.emit(f"br i1 {self.any_lane(large, lanes)}, label %{slow}, label %{done}, !prof !0")
        self.start(slow)
        parts = [self.library_call(name, [x], dtype, lanes) for name in ("sin", "cos")]
        reduced = self.library_call("atan2", parts, dtype, lanes)
        blended = self.let(f"select {type_of('b1', lanes)} {large}, {kind} {reduced}, {kind} {x}")
        self.emit(f"br label %{done}")
        self.start(done)
        return self.let(f"phi {kind} [{x}, %{predecessor}], [{blended}, %{slow}]")
