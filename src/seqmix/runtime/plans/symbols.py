"""Numbers that may differ between the calls that one plan serves.

While a call is planned, its sizes, strides, addresses and numeric options are `Symbol`s. Arithmetic on them gives more
symbols, each with its value in this call and the expression that finds it in any other. A comparison gives a plain
bool, and makes its outcome a guard of the plan. So a back end is written as if for numbers, and a plan serves
exactly the calls for which it would have come out the same.
"""

import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
# A size, a stride or an address. In a plan it may be a `Symbol`, which stands in for an int wherever it goes.
Size = int
_LONGEST_MEANING = 200  # characters
_OPPOSITE = {"==": "!=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}  # no argument is NaN


class Line(NamedTuple):
    """An assignment to `targets`, or with none a guard."""

    targets: tuple[str, ...]
    code: str


class Scope:
    """The arithmetic and the guards of one plan, in the order in which they arose."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.objects: dict[str, Any] = {"inf": math.inf}  # that the code refers to by name
        self.fixed: dict[str, Any] = {}  # the symbols that a guard holds to one value
        self._known: dict[str, Any] = {}
        # A function with a cache of its results, which lasts as long as the plan.
        self.remembering = functools.cache(functools.lru_cache(256, typed=True))

    def read(self, names: Iterable[str], code: str, values: Iterable[Any]) -> tuple[Any, ...]:
        """Symbols for the entries of a tuple that each call brings."""
        symbols = tuple(Symbol(self, name, value) for name, value in zip(names, values))
        if symbols:
            self.lines.append(Line(tuple(x.name for x in symbols), code if len(symbols) > 1 else f"{code}[0]"))
        return symbols

    def define(self, code: str, value: Any) -> Any:
        if code not in self._known:
            self._known[code] = Symbol(self, name := f"n{len(self._known)}", value)
            self.lines.append(Line((name,), code))
        return self._known[code]

    def add_guard(self, guard: str) -> None:
        if Line((), guard) not in self.lines:
            self.lines.append(Line((), guard))

    def refer(self, name: str, x: Any) -> str:
        """A name under which the code can reach an object."""
        while self.objects.setdefault(name, x) is not x:
            name += "_"
        return name

    def source(self, later: str) -> list[str]:
        """Statements that return None unless all guards hold, and that define what the code `later` reads."""
        return [
            f"{', '.join(targets)} = {code}" if targets else f"if not ({code}): return None"
            for targets, code in self._needed_lines(later)
        ]

    def failed_guard(self, arguments: dict[str, Any]) -> str | None:
        """The first guard that does not hold for a call, in terms of its arguments. This launches nothing."""
        variables = self.objects | arguments
        for targets, code in self._needed_lines(""):
            if targets:
                exec(f"{', '.join(targets)} = {code}", variables)
            elif not eval(code, variables):
                return self._spelled_out(code)
        return None

    def _needed_lines(self, later: str) -> list[Line]:
        needed, lines = set(re.findall(r"\w+", later)), []
        for line in reversed(self.lines):
            if not (line.targets and needed.isdisjoint(line.targets)):
                needed.update(re.findall(r"\w+", line.code))
                lines.append(line)
        return lines[::-1]

    def _spelled_out(self, code: str) -> str:
        """With each variable replaced by its definition, as far as that stays readable."""
        meanings: dict[str, str] = {}

        def expand(text: str) -> str:
            return re.sub(r"\w+", lambda word: meanings.get(word[0], word[0]), text)

        for targets, definition in self.lines:
            for i, name in enumerate(targets):
                meaning = expand(definition) + (f"[{i}]" if len(targets) > 1 else "")
                is_operation = re.match(r"[\w.]+ \S+ ", definition)
                meanings[name] = (
                    "..." if len(meaning) > _LONGEST_MEANING else f"({meaning})" if is_operation else meaning
                )
        return expand(code)


def _settled(x: Any) -> Any:
    return x.scope.fixed.get(x.name, x) if isinstance(x, Symbol) else x


def value_of(x: Any) -> Any:
    """What `x` is in the call being planned. A plan must not depend on this, other than through a guard."""
    return x.value if isinstance(x, Symbol) else x


def code_of(x: Any) -> str:
    x = _settled(x)
    return x.name if isinstance(x, Symbol) else repr(x)


def _scope_of(*values: Any) -> Scope | None:
    return next((x.scope for x in map(_settled, values) if isinstance(x, Symbol)), None)


def _operation(sign: str, function: Any, neutral: int | None = None, reflected: bool = False) -> Any:
    def apply(own: "Symbol", other: Any) -> Any:
        if type(other := _settled(other)) is int and other == neutral:
            return own
        a, b = (other, own) if reflected else (own, other)
        scope, value = _scope_of(a, b), function(value_of(a), value_of(b))
        return value if scope is None else scope.define(f"{code_of(a)} {sign} {code_of(b)}", value)

    return apply


def _comparison(sign: str, function: Any) -> Any:
    def compare(own: "Symbol", other: Any) -> bool:
        outcome = function(own.value, value_of(other))
        if _scope_of(own, other) is not None:
            own.scope.add_guard(f"{code_of(own)} {sign if outcome else _OPPOSITE[sign]} {code_of(other)}")
            if sign == "==" and outcome and not isinstance(_settled(other), Symbol):
                own.scope.fixed[own.name] = own.value
        return outcome

    return compare


class Symbol:
    """It has no hash, so that it cannot slip into a cache or a configuration. `int(symbol)` fixes it, for that."""

    def __init__(self, scope: Scope, name: str, value: Any) -> None:
        self.scope, self.name, self.value = scope, name, value

    __add__, __radd__ = _operation("+", operator.add, 0), _operation("+", operator.add, 0, True)
    __sub__, __rsub__ = _operation("-", operator.sub, 0), _operation("-", operator.sub, None, True)
    __mul__, __rmul__ = _operation("*", operator.mul, 1), _operation("*", operator.mul, 1, True)
    __floordiv__, __rfloordiv__ = (
        _operation("//", operator.floordiv, 1),
        _operation("//", operator.floordiv, None, True),
    )
    __truediv__, __rtruediv__ = _operation("/", operator.truediv), _operation("/", operator.truediv, None, True)
    __mod__, __rmod__ = _operation("%", operator.mod), _operation("%", operator.mod, None, True)
    __or__, __ror__ = _operation("|", operator.or_, 0), _operation("|", operator.or_, 0, True)
    __and__, __pow__ = _operation("&", operator.and_), _operation("**", operator.pow)
    __eq__, __lt__, __le__ = (
        _comparison("==", operator.eq),
        _comparison("<", operator.lt),
        _comparison("<=", operator.le),
    )
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __bool__(self) -> bool:
        return not self == 0

    def __index__(self) -> int:
        self.__eq__(self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


def arithmetic(function: Function) -> Function:
    """Make a pure function of numbers one line of a plan's arithmetic, so that its branches are no guards."""

    @functools.wraps(function)
    def apply(*arguments: Any) -> Any:
        scope, value = _scope_of(*arguments), function(*map(value_of, arguments))
        if scope is None:
            return value
        plain = (Symbol, int, float, str, type(None))
        given = [code_of(x) if isinstance(x, plain) else scope.refer("constant", x) for x in arguments]
        remembering = scope.remembering(function) if inspect.isfunction(function) else function
        return scope.define(f"{scope.refer(function.__name__, remembering)}({', '.join(given)})", value)

    return apply  # type: ignore[return-value]


sym_min: Callable[..., Any] = arithmetic(min)
sym_max: Callable[..., Any] = arithmetic(max)
