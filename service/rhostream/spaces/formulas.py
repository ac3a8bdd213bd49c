"""Formulas: a subset of Python's expression syntax, evaluated on NumPy columns.

The text is parsed but never executed. Each permitted AST node is compiled to a NumPy call.
"""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rhostream.errors import format_value
from rhostream_agents.settings import SettingError, format_suggestion
from rhostream_agents.transitions import Array

MAX_CHARACTERS = 2000
MAX_DEPTH = 100
_STRING_CODE_UNIT = -1e300  # strings are encoded as its multiples, outside every numeric range

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: lambda x: 1.0 * (x == 0),
    ast.And: lambda x, y: np.where(x, y, x),
    ast.Or: lambda x, y: np.where(x, x, y),
}
_ORDERINGS = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_EQUALITIES = {ast.Eq: np.equal, ast.NotEq: np.not_equal}
_REDUCERS = {"min": np.minimum, "max": np.maximum}
_SYNTAX_SUMMARY = "arithmetic, comparisons, and, or, not, if and else, min, max and abs"

type ColumnGetter = Callable[[str], Any]  # maps a variable's name to its raw values
type _Evaluator = Callable[[ColumnGetter], Any]


class LabelEncoder:
    """Assigns a numeric code to each string label, so that every column is numeric."""

    def __init__(self) -> None:
        self._codes: dict[str, float] = {}

    def encode_label(self, label: Any) -> float:
        if not isinstance(label, str):
            return float(label)
        return self._codes.setdefault(label, _STRING_CODE_UNIT * (len(self._codes) + 1))

    def encode_labels(self, labels: Sequence[Any]) -> Array:
        return np.array([self.encode_label(label) for label in labels])


class _Expression(NamedTuple):
    evaluate: _Evaluator
    strings: frozenset[str] = frozenset()  # the string labels that it can evaluate to


class Formula:
    """A compiled formula. `key` is its settings key, for error messages.

    `variables` maps each permitted name to its labels if its raw values are label indices, and
    otherwise to None. `variable_names` holds the variables that the formula uses, and
    `string_results` the string labels that it can evaluate to.
    """

    def __init__(
        self,
        key: str,
        text: str,
        variables: Mapping[str, Sequence[Any] | None],
        label_encoder: LabelEncoder,
    ) -> None:
        self.key = key
        self.text = text
        self._variables = variables
        self._label_encoder = label_encoder
        self.variable_names: set[str] = set()
        if len(text) > MAX_CHARACTERS:
            raise self._build_error(
                f"has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}"
            )
        try:  # the parentheses let the text span several lines
            tree = ast.parse(f"({text}\n)", mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise self._build_error(f"{format_value(text)} is not a formula: {cause}") from None
        try:
            self._tree = tree.body
            root = self._compile_node(tree.body, 0)
        except RecursionError:
            raise self._build_error("is nested too deeply") from None
        self._evaluate = root.evaluate
        self.string_results = root.strings

    def __call__(self, columns: ColumnGetter) -> Any:
        """Evaluate on scalars or arrays. Division by zero gives a non-finite result."""
        with np.errstate(all="ignore"):
            return self._evaluate(columns)

    def require_numbers(self) -> Formula:
        """Return `self`, or raise SettingError if the result can be a string label."""
        if self.string_results:
            raise self._build_error(f"must give a number, not {min(self.string_results)!r}")
        return self

    def drop_terms_using(self, names: Set[str]) -> Formula | None:
        """Return the sum of the additive terms that use none of `names`, or None if all do."""
        terms = [
            f"{'+' if sign > 0 else '-'} ({ast.unparse(term)})"
            for sign, term in _iter_terms(self._tree, 1)
            if names.isdisjoint(_iter_names(term))
        ]
        if not terms:
            return None
        return Formula(self.key, " ".join(terms), self._variables, self._label_encoder)

    def _build_error(self, problem: str) -> SettingError:
        return SettingError(f"{self.key}: {problem}")

    def _compile_node(self, node: ast.expr, depth: int) -> _Expression:
        if depth > MAX_DEPTH:
            raise self._build_error("is nested too deeply")

        def compile_call(function: Callable[..., Any], *nodes: ast.expr) -> _Expression:
            evaluators = [self._compile_numeric(child, depth + 1) for child in nodes]
            return _Expression(
                lambda columns: function(*[evaluate(columns) for evaluate in evaluators])
            )

        match node:
            case ast.Constant(value=str() | int() | float() as value):
                return self._compile_constant(value)
            case ast.Name() | ast.Attribute():
                return self._compile_variable(ast.unparse(node))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return compile_call(_OPERATORS[type(operator)], left, right)
            case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
                return compile_call(_OPERATORS[type(operator)], operand)
            case ast.BoolOp(operator, values):
                return compile_call(
                    lambda *arguments: reduce(_OPERATORS[type(operator)], arguments), *values
                )
            case ast.Call(ast.Name("abs"), [operand], []):
                return compile_call(np.abs, operand)
            case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as values, []):
                return compile_call(lambda *arguments: reduce(_REDUCERS[name], arguments), *values)
            case ast.Compare():
                return self._compile_comparison(node, depth + 1)
            case ast.IfExp(test, body, orelse):
                condition = self._compile_numeric(test, depth + 1)
                if_true = self._compile_node(body, depth + 1)
                if_false = self._compile_node(orelse, depth + 1)
                return _Expression(
                    lambda columns: np.where(
                        condition(columns), if_true.evaluate(columns), if_false.evaluate(columns)
                    ),
                    if_true.strings | if_false.strings,
                )
        raise self._build_syntax_error(node)

    def _build_syntax_error(self, node: ast.expr) -> SettingError:
        text = format_value(ast.unparse(node))
        return self._build_error(f"{text} is not allowed; a formula may have {_SYNTAX_SUMMARY}")

    def _compile_numeric(self, node: ast.expr, depth: int) -> _Evaluator:
        return self._require_number(node, self._compile_node(node, depth))

    def _require_number(self, node: ast.expr, expression: _Expression) -> _Evaluator:
        if expression.strings:
            example = (
                f"action == {min(expression.strings)!r}"
                if "action" in self.variable_names
                else "=="
            )
            raise self._build_error(
                f"{format_value(ast.unparse(node))} is a word, where a number is needed; "
                f"compare it, as with {example}"
            )
        return expression.evaluate

    def _compile_constant(self, value: str | float) -> _Expression:
        try:
            code = self._label_encoder.encode_label(value)
        except OverflowError:
            raise self._build_error("has a number that is too large") from None
        return _Expression(lambda _: code, frozenset([value] if isinstance(value, str) else ()))

    def _compile_variable(self, name: str) -> _Expression:
        if name not in self._variables:
            hint = format_suggestion(name, self._variables)
            raise self._build_error(
                f"{format_value(name)} is unknown{hint}; "
                f"it may name {format_value([*self._variables])}"
            )
        self.variable_names.add(name)
        if (labels := self._variables[name]) is None:
            return _Expression(lambda columns: columns(name))
        codes = self._label_encoder.encode_labels(labels)
        strings = frozenset(label for label in labels if isinstance(label, str))
        return _Expression(lambda columns: codes[np.asarray(columns(name), int)], strings)

    def _compile_comparison(self, node: ast.Compare, depth: int) -> _Expression:
        operands = [node.left, *node.comparators]
        expressions = [self._compile_node(operand, depth) for operand in operands]
        comparators = []
        for index, operator in enumerate(map(type, node.ops)):
            left, right = expressions[index : index + 2]
            if operator in _ORDERINGS:
                self._require_number(operands[index], left)
                self._require_number(operands[index + 1], right)
            elif operator not in _EQUALITIES:
                raise self._build_syntax_error(node)
            elif (left.strings or right.strings) and left.strings.isdisjoint(right.strings):
                sides = " and ".join(
                    format_value(sorted(side.strings)) if side.strings else "a number"
                    for side in (left, right)
                )
                raise self._build_error(f"{ast.unparse(node)} compares {sides}, which never agree")
            comparators.append((_ORDERINGS | _EQUALITIES)[operator])

        def evaluate_chain(columns: ColumnGetter) -> Any:
            # Evaluate each operand once; otherwise nested chains take exponential time.
            values = [expression.evaluate(columns) for expression in expressions]
            results = [
                comparator(*pair)
                for comparator, pair in zip(comparators, pairwise(values), strict=True)
            ]
            return 1.0 * reduce(np.logical_and, results)

        return _Expression(evaluate_chain)


def _iter_terms(node: ast.expr, sign: int) -> Iterator[tuple[int, ast.expr]]:
    """Yield each additive term of `node` with its sign, multiplied by `sign`."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            yield from _iter_terms(left, sign)
            yield from _iter_terms(right, -sign if isinstance(operator, ast.Sub) else sign)
        case ast.UnaryOp(ast.USub(), operand):
            yield from _iter_terms(operand, -sign)
        case _:
            yield sign, node


def _iter_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name | ast.Attribute):
        yield ast.unparse(node)
    else:
        yield from (name for child in ast.iter_child_nodes(node) for name in _iter_names(child))
