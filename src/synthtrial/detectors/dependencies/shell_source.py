"""Extracts the references of command lines, shell scripts, config files and scripts in other languages."""

import re
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath

from synthtrial.detectors.dependencies.conventions import CODE_SUFFIXES, INCLUDING_SUFFIXES, OPAQUE_SUFFIXES
from synthtrial.detectors.dependencies.references import WILDCARD, Evidence, ModuleReference, PathReference, References

SUBSTITUTION = re.compile(r"\$\(([^()]*)\)|`([^`]*)`")
VARIABLE = re.compile(r"\$(?:\{(\w+)(?::?[-=]([^{}]*))?[^{}]*\}|(\w+)|[@*])")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
IMPORT = re.compile(r"\bfrom[ \t]+([\w.]+)[ \t]+import[ \t(]+([\w, *]+)|\bimport[ \t]+([\w., ]+)")
REDIRECTED_ARGUMENT = re.compile(r'>\s*"?\$\{?(\d)\}?"?(?!\S)')
OPERATOR = re.compile(r"[();|&]+")
TOKEN = re.compile(r"""[^\s"'(),;:=\[\]{}]+""")
QUOTED = re.compile(r""""([^"]+)"|'([^']+)'""")
DOTTED_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+")
DYNAMIC_INCLUDE = re.compile(r"""\b(source|include)\b(?!\s*\(\s*["'][^"'$]+["']\s*[,)])""")
READING_COMMANDS = frozenset({"source", ".", "cat"})
WRITING_COMMANDS = frozenset({"tee", "touch", "mkdir", "rm"})
KEYWORDS = frozenset({"if", "then", "else", "elif", "do", "while", "until", "!", "{", "exec", "time"})
MAX_NESTING_DEPTH = 4
MAX_VALUE_LENGTH = 4096


def scan_shell(text: str, references: References, depth: int = 0) -> None:
    """Adds the references of the shell script `text` to `references`."""
    scan_imports(text, references)
    references.written_symbols |= {f"argv:{index}" for index in REDIRECTED_ARGUMENT.findall(text)}
    variables: dict[str, str] = {}
    for line in text.replace("\\\r\n", " ").replace("\\\n", " ").splitlines():
        if line.lstrip().startswith("#"):
            continue
        commands = []
        for _ in range(MAX_NESTING_DEPTH):
            commands += [match[1] or match[2] or "" for match in SUBSTITUTION.finditer(line)]
            line = SUBSTITUTION.sub(WILDCARD, line)
        for command in [*commands, line]:
            for words in _split_commands(command):
                _scan_shell_command([_expand_word(word, variables) for word in words], variables, references, depth)


def scan_command(words: Sequence[str], references: References, depth: int = 0) -> None:
    """Adds the references of the command line `words`, which no shell expands, to `references`."""
    script_index = 0
    positional_count = -1  # The program itself is number 0.
    for index, word in enumerate(words):
        previous = words[index - 1] if index else ""
        option, separator, value = word.partition("=") if "=" in word else (previous, "", word)
        if word == "make":
            references.paths.append(PathReference("Makefile", Evidence.READ))
        if re.fullmatch(r"-[a-z]*c", previous) and depth < MAX_NESTING_DEPTH:
            scan_shell(word, references, depth + 1)
        if re.fullmatch(r"-[A-Za-z]?m|--module", option):
            references.modules += [ModuleReference(value), ModuleReference(f"{value}.__main__")]
            script_index = index
            positional_count = 0
        elif re.fullmatch(r"-m[\w.]+", word) and "python" in previous:
            references.modules += [ModuleReference(word[2:]), ModuleReference(f"{word[2:]}.__main__")]
        if option == "PYTHONPATH":
            references.search_paths += filter(None, value.split(":"))
        elif option in ("-C", "--chdir", "--directory", "--cwd"):
            references.working_directories.append(value)
        symbols = [f"argv:{index - script_index}"]
        if separator or option.startswith("-"):
            symbols.append("." + option.lstrip("-").replace("-", "_"))
        elif not word.startswith("-"):
            positional_count += 1
            symbols.append(f"positional:{positional_count}")
        references.paths.append(PathReference(value, Evidence.NAMED, tuple(symbols)))
        if value.startswith("@"):  # argparse's file of arguments
            references.paths.append(PathReference(value[1:], Evidence.READ))
        if PurePosixPath(word).suffix.lower() in CODE_SUFFIXES and not option.startswith("--"):
            script_index = index
            positional_count = 0


def scan_imports(text: str, references: References) -> None:
    """Adds the Python imports in `text`, which need not be valid Python, to `references`."""
    for package, members, modules in IMPORT.findall(text):
        level = len(package) - len(package.lstrip("."))
        for item in (members or modules).split(","):
            name = ".".join(filter(None, [package.lstrip("."), *item.split()[:1]]))
            references.modules.append(ModuleReference(name, level))


def scan_text(text: str, suffix: str, references: References) -> None:
    """Adds the paths and dotted class names in a config file, or in a script that is neither Python nor shell."""
    is_code = suffix in CODE_SUFFIXES
    for line in text.replace('\\"', '"').splitlines():
        if line.lstrip().startswith("#"):
            continue
        tokens = TOKEN.findall(line) + [double or single for double, single in QUOTED.findall(line)]
        # The word before a value is its key, or the function that receives it.
        for previous, token in zip(["", *tokens], tokens, strict=False):
            if "." not in token:
                continue
            is_read = is_code and previous.startswith(("read", "load"))
            references.paths.append(PathReference(token, Evidence.READ if is_read else Evidence.TOKEN, (previous,)))
            if is_code and re.search(r"\b(write|save)|\bfile\s*=", line) and not re.search(r"\b(read|load)", line):
                references.written_paths.append(token)
            if DOTTED_NAME.fullmatch(token) and (token.rpartition(".")[2][0].isupper() or "target" in previous):
                references.modules.append(ModuleReference(token))
    if suffix == ".ipynb":
        scan_imports(text, references)
    if suffix in OPAQUE_SUFFIXES or (suffix in INCLUDING_SUFFIXES and DYNAMIC_INCLUDE.search(re.sub("#.*", "", text))):
        references.dynamic_suffixes.append(suffix)


def _split_commands(line: str) -> list[list[str]]:
    lexer = shlex.shlex(re.sub(r"\$#|\$\{#", "$n{", line), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # a quotation that spans lines, or the text of a here-document
        words = [word.strip("\"'") for word in line.split()]
    commands: list[list[str]] = [[]]
    for word in words:
        if OPERATOR.fullmatch(word):
            commands.append([])
        elif commands[-1] or word not in KEYWORDS:
            commands[-1].append(word)
    return [command for command in commands if command]


def _expand_word(word: str, variables: dict[str, str]) -> str:
    expanded = VARIABLE.sub(lambda match: variables.get(match[1] or match[3], match[2] or WILDCARD), word)
    return expanded.replace("*", WILDCARD)[:MAX_VALUE_LENGTH]


def _scan_shell_command(words: list[str], variables: dict[str, str], references: References, depth: int) -> None:
    arguments = []
    for previous, word in zip(["", *words], words, strict=False):
        assignment = ASSIGNMENT.fullmatch(word)
        if assignment:
            variables[assignment[1]] = assignment[2]
        if re.fullmatch(r"&?>[>|]?", previous):
            references.written_paths.append(word)
        elif previous == "<":
            references.paths.append(PathReference(word, Evidence.READ))
        elif not re.fullmatch(r"[<>&|]+", word):
            arguments.append(word)
    program, *operands = arguments or [""]
    if program in WRITING_COMMANDS:
        references.written_paths += operands
    elif program in ("cd", "pushd"):
        references.working_directories += operands
    elif program in READING_COMMANDS:
        references.paths += [PathReference(operand, Evidence.READ) for operand in operands]
    elif program in ("cp", "mv", "ln", "rsync"):
        # A copy under the same name goes to another directory, such as a temporary one after `cd`.
        if len({PurePosixPath(operand).name for operand in operands[-2:]}) > 1:
            references.written_paths.append(operands[-1])
        references.paths += [PathReference(operand, Evidence.READ) for operand in operands[:-1]]
    elif program not in ("echo", "printf"):
        scan_command(arguments, references, depth)
    # A script whose path is wholly in a variable may be any script of its language.
    if operands[:1] and operands[0].endswith(WILDCARD) and PurePosixPath(operands[0]).name == WILDCARD:
        if program in ("source", ".", "sh", "bash"):
            references.dynamic_suffixes.append(".sh")
        elif "python" in program:
            references.dynamic_suffixes.append(".py")
