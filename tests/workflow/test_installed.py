"""The package as users install it, outside the checkout."""

import shutil
import sys
import sysconfig

import pytest
from builders import ROOT, read_result, run_command, write_tiny_study, write_yolo

SOURCE_DIRECTORIES = ("src", "rules", "scripts", "envs", "profiles", "config")
SOURCE_FILES = ("Snakefile", "pyproject.toml", "README.md", "LICENSE", ".gitignore")
PACKAGE_NAMES = ("synthtrial", "snakemake_logger_plugin_synthtrial")
ISOLATED_ENVIRONMENT = {"PYTHONPATH": ""}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repository")
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(ROOT / name, directory / name)
    for name in SOURCE_FILES:
        shutil.copy(ROOT / name, directory / name)
    run_command("git", "init", cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    run_command("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all", cwd=directory)
    return directory


def install_package(source, directory):
    """Installs `source` into a new virtual environment, and returns the path of its `synthtrial` command.

    The environment shares the dependencies of the present one, but not its editable package.
    """
    python_path = directory / "bin" / "python"
    run_command(sys.executable, "-m", "venv", "--without-pip", directory, cwd=directory.parent)
    pip_arguments = ("--python", python_path, "install", "--no-deps", source)
    run_command(sys.executable, "-m", "pip", *pip_arguments, cwd=directory, env=ISOLATED_ENVIRONMENT)
    (site_packages,) = directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for name in PACKAGE_NAMES:
        program = f"import {name}; print({name}.__file__)"
        module_path = run_command(python_path, "-c", program, cwd=directory, env=ISOLATED_ENVIRONMENT)
        assert module_path.startswith(str(site_packages))
    return directory / "bin" / "synthtrial"


@pytest.mark.parametrize("source_type", ["wheel", "git"])
def test_an_installed_package_completes_a_study(repository, tmp_path, source_type):
    source = f"git+file://{repository}"
    if source_type == "wheel":
        run_command(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=repository)
        (source,) = (tmp_path / "dist").glob("*.whl")
    command_path = install_package(source, tmp_path / "environment")
    directory = tmp_path / "work"
    directory.mkdir()
    options = {"cwd": directory, "env": ISOLATED_ENVIRONMENT}

    run_command(command_path, "init", **options)
    assert "study.yaml" in run_command(command_path, "init", status=2, **options)
    for seed, name in enumerate(("real", "synthetic")):
        write_yolo(directory / "data" / name, 4, seed, ("cone", "cube"))
    run_command(command_path, "init", "--slurm", **options)
    assert "gpu=1" in run_command(command_path, "run", "study.yaml", "--profile", "slurm", "-n", **options)

    write_tiny_study(directory, regimes={"one": {"train": "first"}})
    assert "results/trial/report.html" in run_command(command_path, "run", "study.yaml", **options)
    assert read_result(directory, "runs")["steps"].to_list() == [2]
