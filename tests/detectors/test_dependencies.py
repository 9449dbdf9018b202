"""The local files that are part of a `command` detector's key, and those that are not."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from builders import ROOT

from synthtrial.core.errors import UserError
from synthtrial.core.results import MARKER_NAME, Results
from synthtrial.detectors.command import Command
from synthtrial.workflow.manifests import PLAN
from synthtrial.workflow.signatures import compute_signatures
from synthtrial.workflow.study_loading import open_study

HEADER = "import importlib, json, os, runpy, subprocess, sys\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
# These are in the directory of every program, and none may be a dependency.
UNRELATED_FILES = {
    "study.yaml": "name: trial\ndatasets: {}\ndetectors: {}\n",
    "README.md": "",
    "notes.txt": "",
    "data/annotations.json": "{}",
    "data/labels/1.txt": "",
    f"results/trial/{MARKER_NAME}": "",
    "results/trial/plan.json": "{}",
    "results/trial/runs/record.py": "",
    "env/pyvenv.cfg": "",
    "env/bin/python": "",
    "env/lib/library.py": "",
    "wandb/run-1/train.py": "",
}
# The command, the sources, and the files that it depends on. A file without a source is empty.
PYTHON = "python train.py"
DEPENDENCY_CASES = {
    "transitive": (PYTHON, {"train.py": "import a", "a.py": "from b import x", "b.py": "import a"}, []),
    "in a function": (
        PYTHON,
        {"train.py": "def f():\n try:\n  import a as b\n except OSError:\n  import c"},
        ["a.py", "c.py"],
    ),
    "package": (PYTHON, {"train.py": "from p.q import m"}, ["p/__init__.py", "p/q/__init__.py", "p/q/m.py"]),
    "namespace package": (PYTHON, {"train.py": "import p.m"}, ["p/m.py"]),
    "relative": (
        PYTHON,
        {"train.py": "import p.q.m", "p/q/m.py": "from .. import a\nfrom .b import x"},
        ["p/a.py", "p/q/b.py"],
    ),
    "star": (PYTHON, {"train.py": "from p import *", "p/__init__.py": "__all__ = ['a']"}, ["p/a.py"]),
    "script in a directory": ("python code/train.py", {"code/train.py": "import a"}, ["code/a.py"]),
    "module": ("python -u -m p.train", {"p/train.py": "from . import a"}, ["p/__init__.py", "p/a.py"]),
    "package as module": ("python -m p", {"p/__main__.py": "import a"}, ["a.py"]),
    "launcher": ("python -m torch.distributed.run train.py", {"train.py": "import a"}, ["a.py"]),
    "inline": ("python -c 'from a import main; main()'", {}, ["a.py"]),
    "shebang": ("./train", {"train": "#!/usr/bin/env python3\nimport a"}, ["a.py"]),
    "sys.path with pathlib": (PYTHON, {"train.py": "sys.path.insert(0, str(HERE / 'lib'))\nimport a"}, ["lib/a.py"]),
    "sys.path with os.path": (
        "python code/train.py",
        {"code/train.py": "sys.path.append(os.path.join(os.path.dirname(__file__), '..', 'lib'))\nimport a"},
        ["lib/a.py"],
    ),
    "sys.path in another module": (
        PYTHON,
        {"train.py": "import paths, a", "paths.py": "sys.path[:0] = [str(Path(__file__).resolve().parents[0] / 'x')]"},
        ["x/a.py"],
    ),
    "unknown sys.path": (PYTHON, {"train.py": "sys.path.append(os.environ['LIB'])\nimport a"}, ["vendor/lib/a.py"]),
    "PYTHONPATH": ("env PYTHONPATH=lib python train.py", {"train.py": "import a"}, ["lib/a.py"]),
    "constant dynamic import": (PYTHON, {"train.py": "importlib.import_module('p.a')"}, ["p/a.py"]),
    "dynamic import in a package": (PYTHON, {"train.py": "importlib.import_module(f'p.{x}')"}, ["p/a.py", "p/b.py"]),
    "unknown dynamic import": (PYTHON, {"train.py": "__import__(sys.argv[1])"}, ["a.py", "p/b.py"]),
    "run_path": (PYTHON, {"train.py": "runpy.run_path(HERE / 'x' / 'a.py')"}, ["x/a.py"]),
    "exec": (PYTHON, {"train.py": "exec(open('a.py').read())"}, ["a.py"]),
    "unknown exec": (PYTHON, {"train.py": "exec(open(name).read())"}, ["a.py"]),
    "newer syntax": (PYTHON, {"train.py": "import a\nnew syntax 'c.json'"}, ["a.py", "c.json"]),
    "subprocess": (
        PYTHON,
        {"train.py": "subprocess.run([sys.executable, '-m', 'a'])\nos.system(f'sh b.sh {x}')"},
        ["a.py", "b.sh"],
    ),
    "shell": (
        "bash go.sh",
        {
            "go.sh": '. "$(dirname "$0")/lib/env.sh"\nSRC=code\npython \\\n $SRC/train.py "$@"',
            "code/train.py": "import a",
        },
        ["lib/env.sh", "code/a.py"],
    ),
    "shell with cd": (
        "sh go.sh",
        {"go.sh": "cd code && PYTHONPATH=../lib:$PYTHONPATH python -m a", "code/a.py": "import b"},
        ["lib/b.py"],
    ),
    "shell with a variable": (
        "sh go.sh",
        {"go.sh": "python train_$MODEL.py $(cat flags.txt)"},
        ["train_a.py", "flags.txt"],
    ),
    "here-document": ("sh go.sh", {"go.sh": "python - <<E\nimport a\nprint('it\\'s')\nE"}, ["a.py"]),
    "sh -c": ("sh -c 'source env.sh; python train.py $0'", {"train.py": "import a"}, ["env.sh", "a.py"]),
    "R": ("Rscript train.R", {"train.R": 'source("lib/a.R")'}, ["lib/a.R"]),
    "options": (f"{PYTHON} --config=c.json --anchors a.txt b.ini", {"train.py": ""}, ["c.json", "a.txt", "b.ini"]),
    "option with the seed": (f"{PYTHON} --config=c/seed{{seed}}.json", {"train.py": ""}, ["c/seed0.json"]),
    "positional that is read": (f"{PYTHON} a.txt", {"train.py": "name, *rest = sys.argv[1:]\nopen(name)"}, ["a.txt"]),
    "config beside the script": (
        "python code/train.py",
        {"code/train.py": "json.loads(Path(__file__).with_name('c.json').read_text())\nfit(HERE / 'a.txt')"},
        ["code/c.json", "code/a.txt"],
    ),
    "default of an option": (PYTHON, {"train.py": "parser.add_argument('--hyp', default='h.yaml')"}, ["h.yaml"]),
    "root from another module": (PYTHON, {"train.py": "from a import ROOT\nfit(ROOT / 'c.json')"}, ["a.py", "c.json"]),
    "config by name": (PYTHON, {"train.py": "open(HERE / f'{name}.yaml')"}, ["a.yaml", "b.yaml"]),
    "config directory": (PYTHON, {"train.py": "@hydra.main(config_path='conf')\ndef f(): pass"}, ["conf/model/a.yaml"]),
    "config that includes": (
        f"{PYTHON} c/a.yaml",
        {"train.py": "", "c/a.yaml": "base: b.yaml\n_target_: p.net.Net"},
        ["c/b.yaml", "p/net.py"],
    ),
    "config that is copied": (
        PYTHON,
        {"train.py": "fit(HERE / 'c.json')\n(out / 'c.json').write_text(text)\nshutil.copy('d.json', out)"},
        ["c.json", "d.json"],
    ),
    "one variable for two files": (
        PYTHON,
        {"train.py": "def f():\n path = 'c.json'\n fit(path)\n path = 'd.json'\n open(path, 'w')"},
        ["c.json"],
    ),
    "initial weights": (PYTHON, {"train.py": "torch.load(HERE / 'init.pt')"}, ["init.pt"]),
    "config that a helper copies": (
        PYTHON,
        {"train.py": "def put(path):\n open(path, 'w')\nfit(HERE / 'a.json')\nput(out / 'a.json')"},
        ["a.json"],
    ),
    "aliases": (
        PYTHON,
        {"train.py": "from sys import path\nfrom importlib import import_module as get\npath.append('x')\nget('a')"},
        ["x/a.py"],
    ),
    "package resource": (PYTHON, {"train.py": "resources.files('p').joinpath('c.json').read_text()"}, ["p/c.json"]),
    "table by name": (PYTHON, {"train.py": "open(HERE / 'tables' / name)"}, ["tables/a.txt"]),
    "shell in its directory": ("sh x/go.sh", {"x/go.sh": 'cd "$(dirname "$0")"\npython -m a'}, ["x/a.py"]),
    "unknown use of a positional": (f"{PYTHON} a.txt", {"train.py": ""}, ["a.txt"]),
    "weights of an earlier run": (f"{PYTHON} --weights runs/a/best.pt", {"train.py": ""}, ["runs/a/best.pt"]),
    "config that is saved elsewhere": (
        f"{PYTHON} --config c.json",
        {"train.py": "save_run(out, args.config)\nopen(ROOT / 'a.json')\nopen(out / 'a.json', 'w')"},
        ["c.json", "a.json"],
    ),
}
# The command, its source, and the files that it writes.
OUTPUT_CASES = {
    "open": (PYTHON, "FILE = HERE / 'a.txt'\ndef f():\n with open(FILE, 'a') as s: pass", ["a.txt"]),
    "read and written": (PYTHON, "p = Path('a.json')\np.write_text(p.read_text())", ["a.json"]),
    "checkpoint": (PYTHON, "torch.save(m, f'm{seed}.pt')\ntorch.load('m0.pt')", ["m0.pt", "m1.pt"]),
    "helper": (PYTHON, "def note(text, path):\n Path(path).open('a')\nnote('x', 'a.json')", ["a.json"]),
    "option": (f"{PYTHON} --trace=a.json --log b.txt", "open(args.trace, mode='w')", ["a.json", "b.txt"]),
    "default": (PYTHON, "parser.add_argument('--trace', default='a.json')\nopen(args.trace, 'w')", ["a.json"]),
    "positional": (f"{PYTHON} x a.json", "open(sys.argv[2], 'w')", ["a.json"]),
    "generated config": (PYTHON, "Path('d.yaml').write_text(text)\nmodel.train(data='d.yaml')", ["d.yaml"]),
    "library": (PYTHON, "YOLO('yolov8n.pt')\nload('runs/train/best.pt')", ["yolov8n.pt", "runs/train/best.pt"]),
    "names from the data": (PYTHON, "open(f'{stem}.txt')\nopen(root / 'labels' / f'{stem}.txt')", []),
    "task files": (PYTHON, "open(Path(train) / 'annotations.json')\nprint('README.md')", ["annotations.json"]),
    "unused module": (PYTHON, "import numpy, data, results", ["plot.py", "other.yaml"]),
    "redirection": (
        "sh -c 'python train.py --x a.json > a.json 2>> b.json | tee c.json'",
        "",
        ["a.json", "b.json", "c.json"],
    ),
    "system files": (PYTHON, "open('/' + a + '/' + b)\nopen(f'/etc/{a}.conf')\nopen('/etc/passwd')", []),
    "own cache": (PYTHON, "p = HERE / 'features' / f'{name}.npy'\nnp.save(p, np.load(p))", ["features/a.npy"]),
    "environment": (f"env/bin/{PYTHON}", "open('/dev/null')", []),
    "argparse positional": (f"{PYTHON} --n 1 a.txt", "parser.add_argument('calls')\nopen(args.calls, 'a')", ["a.txt"]),
    "YAML in the command": (f"{PYTHON} --trace a.yaml", "open(args.trace, 'w')", ["a.yaml"]),
}


@pytest.fixture(autouse=True)
def no_inherited_search_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def write_files(directory, sources):
    for name, text in sources.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + text if name.endswith(".py") and text else text)


def find_code_files(directory, run, **settings):
    settings |= {"type": "command", "run": f"{run} {{train}} {{images}} {{out}}"}
    command = Command.model_validate(settings, context={"directory": directory})
    return [os.path.relpath(path, directory) for path in command.get_code_paths()]


@pytest.mark.parametrize("case", DEPENDENCY_CASES)
def test_dependencies_are_detected_exactly(tmp_path, case):
    run, sources, other_names = DEPENDENCY_CASES[case]
    directory = tmp_path / "it's [a] {project}*"
    sources = dict.fromkeys(other_names, "") | sources
    write_files(directory, UNRELATED_FILES | sources)
    assert sorted(find_code_files(directory, run)) == sorted(sources)


@pytest.mark.parametrize("case", OUTPUT_CASES)
def test_outputs_are_not_dependencies(tmp_path, case):
    run, source, output_names = OUTPUT_CASES[case]
    write_files(tmp_path, UNRELATED_FILES | dict.fromkeys(output_names, "") | {"train.py": source})
    assert find_code_files(tmp_path, run) == ["train.py"]


def test_outputs_and_code_override_the_analysis(tmp_path):
    write_files(tmp_path, {"train.py": "import p.a\nfit('a.json')", "p/a.py": "import b", "b.py": "", "a.json": ""})
    assert find_code_files(tmp_path, PYTHON, code="p", outputs="a.json") == ["p", "train.py", "b.py"]


def test_an_editable_install_is_followed(tmp_path):
    link = {"env/lib/python3.11/site-packages/mine.pth": str(tmp_path / "elsewhere")}
    write_files(tmp_path, UNRELATED_FILES | link | {"train.py": "import mine", "elsewhere/mine.py": ""})
    assert find_code_files(tmp_path, f"env/bin/{PYTHON}") == ["train.py", "elsewhere/mine.py"]


def test_the_shipped_example_has_no_dependencies():
    design = open_study(ROOT / "config/own-program.yaml").design
    assert design.detectors["centres"].get_code_paths() == [ROOT / "config/own-program/train.py"]


@pytest.mark.parametrize("seed", range(5))
def test_random_import_graphs_match_the_interpreter(tmp_path, seed):
    rng = np.random.default_rng(seed)
    names = [f"{rng.choice(['', 'p.', 'p.q.', 'r.'])}m{index}" for index in range(14)]
    forms = ["import {}", "from {} import *", "importlib.import_module('{}')", "def f():\n import {}\nf()"]
    sources = {"p/__init__.py": "", "p/q/__init__.py": ""}
    for index, name in enumerate(["train", *names]):
        imported = [other for other in names[index:] if rng.random() < 0.2]
        sources[name.replace(".", "/") + ".py"] = "\n".join(["pass", *map(rng.choice(forms).format, imported)])
    sources["train.py"] += "\nfor m in list(sys.modules.values()): print(vars(m).get('__file__'))"
    write_files(tmp_path, sources)
    output = subprocess.check_output([sys.executable, "-S", tmp_path / "train.py"], text=True)
    expected = {os.path.relpath(line, tmp_path) for line in output.splitlines() if line.startswith(str(tmp_path))}
    assert set(find_code_files(tmp_path, PYTHON)) == expected


def test_an_edited_module_changes_the_key_and_the_signature(planned, tmp_path):
    detector = {"type": "command", "run": "python code/train.py {train} {images} {out}"}

    def get_state():
        (key,) = planned(detector)[1].stages
        return key, compute_signatures(open_study(tmp_path / "study.yaml"), Results(tmp_path / "results"), None)[PLAN]

    write_files(tmp_path / "code", {"train.py": "import a\nraise SystemExit", "a.py": "import b", "b.py": "x = 1"})
    original = get_state()
    write_files(tmp_path / "code", {"README.md": "edited", "plot.py": "edited"})
    assert get_state() == original
    write_files(tmp_path / "code", {"b.py": "x = 2"})
    edited = get_state()
    assert edited[0] != original[0]
    assert edited[1] != original[1]


def test_a_moved_project_has_dependencies_in_the_same_order(tmp_path):
    write_files(tmp_path / "z", {"train.py": "import b, a\nfit('c.json')", "a.py": "", "b.py": "", "c.json": ""})
    shutil.copytree(tmp_path / "z", tmp_path / "a")
    assert find_code_files(tmp_path / "a", PYTHON) == find_code_files(tmp_path / "z", PYTHON)


def test_an_undetected_output_fails_with_the_setting_that_declares_it(trained, tmp_path):
    source = "def get(): return 'a'\nPath(get() + '.json').write_text('new')\nPath(sys.argv[3]).write_text('[]')"
    write_files(tmp_path, {"train.py": source, "a.json": "old"})
    detector = {"type": "command", "run": [sys.executable, "train.py", "{train}", "{images}", "{out}", "a.json"]}
    with pytest.raises(UserError, match=r"a\.json changed.*`outputs`"):
        trained(detector)
    (stored,) = trained(detector | {"outputs": "a.json"})
    assert stored.is_recorded()
