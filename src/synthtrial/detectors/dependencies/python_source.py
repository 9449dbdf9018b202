"""Extracts the references of a Python file from its syntax tree."""

import ast
import re
import warnings
from collections import ChainMap, deque
from collections.abc import Sequence
from pathlib import Path

from synthtrial.detectors.dependencies.conventions import CONFIG_WORD, has_word, read_source
from synthtrial.detectors.dependencies.expressions import (
    MAX_VALUE_COUNT,
    SYMBOL_PREFIX,
    UNKNOWN,
    Values,
    erase_symbols,
    evaluate_expression,
    get_function_name,
    get_variable_name,
)
from synthtrial.detectors.dependencies.references import WILDCARD, Evidence, ModuleReference, PathReference, References
from synthtrial.detectors.dependencies.shell_source import scan_command, scan_imports, scan_shell

Function = ast.FunctionDef | ast.AsyncFunctionDef
IMPORTING_FUNCTIONS = frozenset({"import_module", "__import__", "run_module", "locate", "resolve_name"})
EXECUTING_FUNCTIONS = frozenset({"exec", "run_path", "spec_from_file_location", "SourceFileLoader", "load_source"})
PROCESS_FUNCTIONS = frozenset({"system", "popen", "run", "Popen", "call", "check_call", "check_output"})
COPYING_FUNCTIONS = frozenset({"copy", "copy2", "copyfile", "copytree", "move", "urlretrieve", "download_url_to_file"})
WRITING_METHODS = frozenset({"write_text", "write_bytes", "touch", "mkdir", "unlink"})
WRITING_FUNCTION = re.compile(r"_?(save|dump|write_|imwrite|to_(csv|json|parquet|pickle)|makedirs|\w*FileHandler).*")
READING_FUNCTION = re.compile(r"_?(load|read|fromfile|from_file|merge_from_file|genfromtxt|imread).*")
PATH_EXPRESSIONS = (ast.Constant, ast.JoinedStr, ast.BinOp, ast.Call)


def scan_python(path: Path, references: References) -> None:
    """Adds the references of the Python file `path` to `references`."""
    text = read_source(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
        PythonScanner(path, references).scan_module(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # The program's own interpreter may be newer than this one, so it may load any module.
        scan_imports(text, references)
        references.dynamic_suffixes.append(".py")
        references.paths += [PathReference(name, Evidence.TOKEN) for name in re.findall(r"[\w./-]+\.\w+", text)]


class PythonScanner:
    """Visits statements in order, and tracks the patterns that each variable may hold."""

    def __init__(self, path: Path, references: References) -> None:
        self.references = references
        self.variables: ChainMap[str, Values] = ChainMap({"__file__": (str(path),)})
        self.aliases: dict[str, str] = {}  # the qualified name of each imported name
        self.positional_names: list[str] = []  # of argparse, in order
        self.assignment_blocks: dict[str, int] = {}
        self.pending_functions: deque[tuple[Function, ChainMap[str, Values]]] = deque()

    def scan_module(self, module: ast.Module) -> None:
        """Scans each function after its enclosing scope, whose variables are then known."""
        self._scan_block(module.body)
        while self.pending_functions:
            function, enclosing = self.pending_functions.popleft()
            self.variables = enclosing.new_child()
            self._bind_parameters(function)
            self._scan_block(function.body)
        for index, name in enumerate(self.positional_names, 1):
            if f".{name}" in self.references.written_symbols:
                self.references.written_symbols.add(f"positional:{index}")

    def _bind_parameters(self, function: Function) -> None:
        arguments = function.args
        positional = [*arguments.posonlyargs, *arguments.args]
        defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
        parameters = [parameter for parameter in positional + arguments.kwonlyargs if parameter.arg != "self"]
        for index, parameter in enumerate(parameters):
            values = tuple(f"{SYMBOL_PREFIX}{function.name}:{key}" for key in (index, parameter.arg))
            if parameter in defaults:
                values += self._evaluate_node(defaults[parameter])
            self.variables[parameter.arg] = values

    def _scan_block(self, statements: Sequence[ast.AST]) -> None:
        for statement in statements:
            match statement:
                case ast.Import():
                    self.references.modules += [ModuleReference(alias.name) for alias in statement.names]
                    self.aliases |= {alias.asname: alias.name for alias in statement.names if alias.asname}
                case ast.ImportFrom():
                    names = [".".join(filter(None, [statement.module, alias.name])) for alias in statement.names]
                    self.references.modules += [ModuleReference(name, statement.level) for name in names]
                    local_names = [alias.asname or alias.name for alias in statement.names]
                    self.aliases.update(zip(local_names, names, strict=True))
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self.pending_functions.append((statement, self.variables))
                    for node in [*statement.decorator_list, *statement.args.defaults, *statement.args.kw_defaults]:
                        self._scan_expression(node, ())
                case ast.Assign(value=value, targets=[target, *_]) | ast.AnnAssign(value=value, target=target):
                    self._scan_assignment(target, value, id(statements))
                case ast.AugAssign() if self._get_qualified_name(statement.target) == "sys.path":
                    self.references.search_paths += erase_symbols(self._evaluate_node(statement.value))
                case ast.Expr(value=ast.Constant()):  # a docstring
                    pass
                case ast.For():
                    self._scan_assignment(statement.target, statement.iter, id(statement))
                    self._scan_block(statement.body + statement.orelse)
                case _:
                    self._scan_fields(statement)

    def _scan_fields(self, statement: ast.AST) -> None:
        for _, value in ast.iter_fields(statement):
            children = value if isinstance(value, list) else [value]
            if children and isinstance(children[0], ast.stmt | ast.excepthandler | ast.match_case | ast.withitem):
                self._scan_block(children)
            else:
                for child in children:
                    self._scan_expression(child, ())

    def _scan_assignment(self, target: ast.expr, value: ast.expr | None, block_id: int) -> None:
        if value is None:
            return
        name = get_variable_name(target)
        self._scan_expression(value, (name,) if name else ())
        if isinstance(target, ast.Tuple):
            self._unpack_tuple(target, value)
        elif "sys.path" in map(self._get_qualified_name, (target, getattr(target, "value", target))):
            lists = [node for node in ast.walk(value) if isinstance(node, ast.List)]
            self.references.search_paths += [
                path for node in lists for path in erase_symbols(self._evaluate_node(node))
            ]
        elif name:
            values = self._evaluate_node(value)
            # An assignment in another block may be conditional, so the earlier values remain possible.
            if self.assignment_blocks.get(name) != block_id:
                values += self.variables.maps[0].get(name, ())
            self.variables[name] = tuple(dict.fromkeys(values))[:MAX_VALUE_COUNT]
            self.assignment_blocks[name] = block_id

    def _unpack_tuple(self, target: ast.Tuple, value: ast.expr) -> None:
        arguments = re.search(r"\bargv(?:\[(\d*):|$)", ast.unparse(value))
        for index, element in enumerate(target.elts):
            values = UNKNOWN
            if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
                values = self._evaluate_node(value.elts[index])
            elif arguments:
                values = (f"{SYMBOL_PREFIX}argv:{index + int(arguments[1] or 0)}",)
            self.variables[get_variable_name(element) or "_"] = values

    def _scan_expression(self, node: object, symbols: tuple[str, ...], is_path_part: bool = False) -> None:
        """Records each outermost path expression in `node`, with the `symbols` that receive its value."""
        if not isinstance(node, ast.expr | ast.comprehension) or isinstance(node, ast.Name):
            return
        if isinstance(node, ast.Constant) and (is_path_part or not isinstance(node.value, str)):
            return
        is_path = False
        if isinstance(node, PATH_EXPRESSIONS):
            patterns = [value for value in erase_symbols(self._evaluate_node(node)) if value.strip(WILDCARD + "/")]
            is_path = bool(patterns)
            if not is_path_part:
                self.references.paths += [PathReference(pattern, Evidence.NAMED, symbols) for pattern in patterns]
        if isinstance(node, ast.Call) and not is_path:
            self._scan_call(node)
            return
        if isinstance(node, ast.List) and any(getattr(element, "value", None) == "-m" for element in node.elts):
            scan_command([erase_symbols(self._evaluate_node(element))[0] for element in node.elts], self.references)
        # The operands of an attribute such as `.parent` belong to the enclosing path.
        is_part = is_path or (is_path_part and isinstance(node, ast.Attribute | ast.FormattedValue))
        for child in ast.iter_child_nodes(node):
            self._scan_expression(child, symbols, is_part)

    def _scan_call(self, call: ast.Call) -> None:
        name = get_function_name(call)
        self._scan_expression(getattr(call.func, "value", call.func), ())
        for index, argument in enumerate(call.args):
            self._scan_expression(argument, (f"{name}:{index}",))
        for keyword in call.keywords:
            symbols = [f"{name}:{keyword.arg}"]
            if name in ("add_argument", "option") and keyword.arg == "default":
                options = [value for argument in call.args for value in self._evaluate_node(argument)]
                symbols += ["." + option.lstrip("-").replace("-", "_") for option in options]
            self._scan_expression(keyword.value, tuple(symbols))
        if name == "add_argument" and call.args:
            self.positional_names += [value for value in self._evaluate_node(call.args[0]) if not value.startswith("-")]
        self._scan_code_loading(call, name)
        self._scan_file_access(call, name)

    def _scan_code_loading(self, call: ast.Call, name: str) -> None:
        references = self.references
        owner = self._get_qualified_name(getattr(call.func, "value", call))
        if isinstance(call.func, ast.Name):
            name = self._get_qualified_name(call.func).rpartition(".")[2]
        operands = [*call.args, *(keyword.value for keyword in call.keywords)]
        if not operands:
            return
        if name in IMPORTING_FUNCTIONS:
            packages = erase_symbols(self._evaluate_node(operands[1])) if operands[1:] else UNKNOWN
            for pattern in erase_symbols(self._evaluate_node(operands[0])):
                level = len(pattern) - len(pattern.lstrip("."))
                references.modules.append(ModuleReference(pattern.lstrip(".").partition(":")[0], level))
                references.modules += [ModuleReference(package + pattern) for package in packages if level == 1]
                if name == "__import__" and operands[1:]:
                    references.modules.append(ModuleReference(f"{pattern}.{WILDCARD}"))
        elif name in EXECUTING_FUNCTIONS:
            patterns = [value for node in ast.walk(call) for value in self._evaluate_node(node)]
            if not any(pattern.endswith(".py") and pattern.strip(WILDCARD) != ".py" for pattern in patterns):
                references.dynamic_suffixes.append(".py")
        elif (owner == "sys.path" and name in ("insert", "append", "extend")) or name == "addsitedir":
            references.search_paths += erase_symbols(self._evaluate_node(operands[-1]))
        elif name == "chdir":
            references.working_directories += erase_symbols(self._evaluate_node(operands[0]))
        elif owner == "torch.hub" and name == "load":
            directories = erase_symbols(self._evaluate_node(operands[0]))
            references.paths += [PathReference(f"{directory}/hubconf.py", Evidence.READ) for directory in directories]
        elif name in PROCESS_FUNCTIONS:
            for command in erase_symbols(self._evaluate_node(operands[0])):
                scan_shell(command, references)
            for keyword in call.keywords:
                if keyword.arg == "cwd":
                    references.working_directories += erase_symbols(self._evaluate_node(keyword.value))

    def _scan_file_access(self, call: ast.Call, name: str) -> None:
        owner = getattr(call.func, "value", None)
        owner_name = get_variable_name(owner) if owner else None
        operands = [*call.args, *(keyword.value for keyword in call.keywords)]
        if name in ("open", "File", "ZipFile", "FileIO"):
            modes = [node for node in operands if re.fullmatch(r"[rwaxbt+]{1,3}", str(getattr(node, "value", "")))]
            is_write = any(set(str(node.value)) & set("wax+") for node in modes if isinstance(node, ast.Constant))
            self._record_access([owner, *[node for node in operands[:1] if node not in modes]], is_write)
        elif name in WRITING_METHODS:
            self._record_access([owner, *(operands[:1] if owner_name == "os" else [])], is_write=True)
        elif name in ("read_text", "read_bytes"):
            self._record_access([owner], is_write=False)
        elif name in COPYING_FUNCTIONS or (owner_name == "os" and name in ("rename", "replace")):
            self._record_access(operands[:1], is_write=False)
            self._record_access(operands[1:2], is_write=True)
        elif name == "basicConfig" or (WRITING_FUNCTION.fullmatch(name) and owner_name != "wandb"):
            # The name does not say which operand is the destination, and a config is usually passed as an input.
            destinations = [node for node in operands if not has_word(CONFIG_WORD, [ast.unparse(node)])]
            self._record_access(destinations, is_write=True)
        elif READING_FUNCTION.fullmatch(name):
            self._record_access(operands[:1], is_write=False)

    def _record_access(self, nodes: Sequence[ast.AST | None], is_write: bool) -> None:
        references = self.references
        for value in [value for node in nodes if node for value in self._evaluate_node(node)]:
            if value.startswith(SYMBOL_PREFIX):
                symbols = references.written_symbols if is_write else references.read_symbols
                symbols.add(value.removeprefix(SYMBOL_PREFIX))
            elif is_write:
                references.written_paths.append(value)
            else:
                references.paths.append(PathReference(value, Evidence.READ))

    def _get_qualified_name(self, node: ast.AST) -> str:
        first, separator, rest = (get_variable_name(node) or "").partition(".")
        return self.aliases.get(first, first) + separator + rest

    def _evaluate_node(self, node: ast.AST) -> Values:
        return evaluate_expression(node, self.variables)
