"""Evaluates the Python expressions that build paths and module names, as far as their source determines them."""

import ast
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice, product

from synthtrial.detectors.dependencies.references import WILDCARD

Values = tuple[str, ...]  # the patterns that an expression may have
Variables = Mapping[str, Values]

SYMBOL_PREFIX = "\1"  # marks a value that is wholly an option, a command-line argument or a function's parameter
UNKNOWN: Values = (WILDCARD,)
MAX_VALUE_COUNT = 32
MAX_VALUE_LENGTH = 4096
FORMAT_FIELD = re.compile(r"\{[^{}]*\}|%[-\d.]*[sd]|\*+")
JOINING_FUNCTIONS = frozenset({"Path", "PurePath", "PosixPath", "join", "joinpath", "glob", "rglob"})
IDENTITY_FUNCTIONS = frozenset(
    {"str", "fspath", "abspath", "realpath", "normpath", "relpath", "expanduser", "resolve", "absolute", "as_posix"}
    | {"format", "sorted", "list"}
)


def get_function_name(call: ast.Call) -> str:
    """Returns the last component of the called name: `join` for `os.path.join(...)`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def get_variable_name(node: ast.AST) -> str | None:
    """Returns `name` or `owner.name` for an expression of that form."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def erase_symbols(values: Values) -> Values:
    """Returns `values` with `WILDCARD` in place of each symbol."""
    return tuple(WILDCARD if value.startswith(SYMBOL_PREFIX) else value for value in values)


def evaluate_expression(node: ast.AST, variables: Variables) -> Values:
    """Returns the patterns of `node`, given those of the `variables` in scope."""
    name = get_variable_name(node)
    if name and name in variables:
        return variables[name]
    match node:
        case ast.Constant(value=str(text)) if len(text) < MAX_VALUE_LENGTH:
            return (FORMAT_FIELD.sub(WILDCARD, text),)
        case ast.JoinedStr(values=parts):
            return _combine_values("".join, parts, variables)
        case ast.FormattedValue(value=value) | ast.NamedExpr(value=value):
            return evaluate_expression(value, variables)
        case ast.BinOp(op=ast.Add()):
            return _combine_values("".join, [node.left, node.right], variables)
        case ast.BinOp(op=ast.Div()):
            return _combine_values(_join_paths, [node.left, node.right], variables)
        case ast.BinOp(op=ast.Mod()):
            return evaluate_expression(node.left, variables)
        case ast.IfExp():
            return _merge_values([node.body, node.orelse], variables)
        case ast.BoolOp(values=options) | ast.List(elts=options) | ast.Tuple(elts=options):
            return _merge_values(options, variables)
        case ast.Attribute(attr="parent"):
            return _get_parents(node.value, 1, variables)
        case ast.Attribute(value=ast.Name(id=owner)) if owner != "self":
            return (f"{SYMBOL_PREFIX}.{node.attr}",)
        case ast.Subscript(value=ast.Attribute(attr="parents", value=path), slice=ast.Constant(value=int(index))):
            return _get_parents(path, min(index + 1, MAX_VALUE_COUNT), variables)
        case ast.Subscript(slice=ast.Constant(value=int(index))) if get_variable_name(node.value) in (
            "sys.argv",
            "argv",
        ):
            return (f"{SYMBOL_PREFIX}argv:{index}",)
        case ast.Call():
            return _evaluate_call(node, variables)
    return UNKNOWN


def _evaluate_call(call: ast.Call, variables: Variables) -> Values:
    function_name = get_function_name(call)
    operands = list(call.args)
    owner = getattr(call.func, "value", None)
    # `os.path.join(a, b)` takes its path as an argument, and `a.joinpath(b)` as the object.
    if owner and get_variable_name(owner) not in ("os", "os.path", "osp", "pathlib", "glob"):
        is_path_module = get_variable_name(owner) == "path" and function_name in ("join", "dirname", "abspath")
        if function_name == "join" and not is_path_module:
            return UNKNOWN
        operands = operands if is_path_module else [owner, *operands]
    if function_name in ("cwd", "getcwd") or (function_name == "Path" and not operands):
        return (".",)
    if function_name in ("get", "getenv") and len(call.args) == 2:
        return (WILDCARD, *evaluate_expression(call.args[1], variables))
    if not operands:
        return UNKNOWN
    if function_name in IDENTITY_FUNCTIONS or (function_name in JOINING_FUNCTIONS and len(operands) == 1):
        return evaluate_expression(operands[0], variables)
    if function_name in JOINING_FUNCTIONS:
        return _combine_values(_join_paths, operands, variables)
    if function_name == "files" and call.args:  # importlib.resources
        packages = erase_symbols(evaluate_expression(call.args[0], variables))
        return tuple(
            f"{WILDCARD}/{package.replace('.', '/')}" if package != WILDCARD else package for package in packages
        )
    if function_name == "dirname":
        return _get_parents(operands[0], 1, variables)
    if function_name == "with_name" and len(operands) == 2:
        return _combine_values(lambda parts: _join_paths([_get_parent(parts[0]), parts[1]]), operands, variables)
    if function_name == "with_suffix" and len(operands) == 2:
        return _combine_values(lambda parts: posixpath.splitext(parts[0])[0] + parts[1], operands, variables)
    if function_name == "replace" and len(operands) == 3:
        return _combine_values(lambda parts: parts[0].replace(parts[1], parts[2], 1), operands, variables)
    return UNKNOWN


def _combine_values(combine: Callable[[Sequence[str]], str], nodes: Sequence[ast.AST], variables: Variables) -> Values:
    operands = [erase_symbols(evaluate_expression(node, variables)) for node in nodes]
    values = (combine(parts)[:MAX_VALUE_LENGTH] for parts in islice(product(*operands), MAX_VALUE_COUNT))
    return tuple(dict.fromkeys(values))


def _merge_values(nodes: Sequence[ast.AST], variables: Variables) -> Values:
    values = dict.fromkeys(value for node in nodes for value in evaluate_expression(node, variables))
    return tuple(values)[:MAX_VALUE_COUNT] or UNKNOWN


def _join_paths(parts: Sequence[str]) -> str:
    return posixpath.join(*parts)


def _get_parent(pattern: str) -> str:
    return posixpath.dirname(pattern) or (WILDCARD if WILDCARD in pattern else ".")


def _get_parents(node: ast.AST, level: int, variables: Variables) -> Values:
    values = erase_symbols(evaluate_expression(node, variables))
    for _ in range(level):
        values = tuple(map(_get_parent, values))
    return values
