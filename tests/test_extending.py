"""The examples in docs/extending.md, added to a copy of the package and used in one study."""

import re
import shutil
import sys

from builders import ROOT, parse_jobs, read_result, run_command, run_study, write_coco, write_json, write_tiny_study

BLOCK = re.compile(r"```(\w+)\n# (\S+)\n(.*?)```", re.DOTALL)


def get_diff_version(diff, omitted_marker):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != omitted_marker)


def test_a_detector_an_operation_a_format_and_a_figure_are_added_as_documented(tmp_path):
    source = tmp_path / "checkout" / "src"
    plugin = tmp_path / "plugin"
    site = tmp_path / "site"
    study = tmp_path / "study"
    for name in ("src", "rules", "scripts", "envs", "profiles"):
        shutil.copytree(ROOT / name, source.parent / name)
    shutil.copy(ROOT / "Snakefile", source.parent)
    plugin.mkdir()
    for language, name, text in BLOCK.findall((ROOT / "docs" / "extending.md").read_text()):
        path = (source if name.startswith("synthtrial/") else plugin) / name
        if language == "diff":
            assert text.count("\n+") == 1
            assert get_diff_version(text, "+") in path.read_text()
            text = path.read_text().replace(get_diff_version(text, "+"), get_diff_version(text, "-"))
        path.write_text(text)
    run_command(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, plugin, cwd=tmp_path)

    coco = write_coco(study / "drawn", 12, 5, {1: "a", 2: "b"})
    names = {image["id"]: image["file_name"] for image in coco["images"]}
    corners = {}
    for annotation in coco["annotations"]:
        x, y, w, h = annotation["bbox"]
        box = [" ab"[annotation["category_id"]], x, y, x + w, y + h]
        corners.setdefault(names[annotation["image_id"]], []).append(box)
    write_json(study / "drawn" / "annotations.json", {"corners": corners})
    datasets = {"drawn": {"read": "drawn"}, "busy": {"crowded": "drawn"}, "held": {"read": "held"}}
    keys = {"datasets": datasets, "regimes": {"one": {"train": "busy"}}}
    write_tiny_study(study, detectors={"net": {"type": "mean_box"}}, **keys)
    installed = {"PYTHONPATH": f"{source}:{site}"}
    assert parse_jobs(run_study(study, env=installed)) == (["net/one/seed-0"], [])

    busy = [boxes for boxes in corners.values() if len(boxes) >= 2]
    assert read_result(study, "runs").select("images", "boxes").row(0) == (len(busy), sum(map(len, busy)))
    widths = [(right - left) / 80 for boxes in busy for name, left, _, right, _ in boxes if name == "a"]
    detections = read_result(study, "runs/net/one/seed-0/detections").filter(**{"class": "a"})
    assert (detections["w"] - sum(widths) / len(widths)).abs().max() < 1e-9
    assert (study / "results" / "trial" / "figures" / "times.png").exists()

    module = site / "mean_box.py"
    module.write_text(module.read_text().replace("    scale:", "    newer: int = 3\n    scale:"))
    assert parse_jobs(run_study(study, "metrics", env=installed)) == ([], [])
    assert "unknown type" in run_study(study, status=2, env={"PYTHONPATH": str(source)})
    run_command("synthtrial", "report", "results/trial", cwd=study, env={"PYTHONPATH": str(source)})
    assert "net was of type mean_box" in (study / "results" / "trial" / "report.html").read_text()
