from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from synthtrial.core.boxes import compute_iou_matrix, to_xyxy
from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.datasets import simulation
from synthtrial.datasets.context import Context
from synthtrial.datasets.operations import simulate
from synthtrial.datasets.simulation import simulate_scene
from synthtrial.datasets.simulation.piles import draw_pile
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.simulation import Simulate

DOMAINS = ["render", "field"]


def run_simulate(directory, name="scenes", classes=None, threads=1, **settings):
    spec = Simulate(**{"simulate": "piles", "n": 4, "size": 64} | settings)
    return simulate.build_dataset(spec, Context(name, classes, DatasetStore(directory), threads))


def test_image_table_describes_the_files(tmp_path):
    dataset = run_simulate(tmp_path, size=96)
    assert len(dataset) == 4
    for row in dataset.images.iter_rows(named=True):
        path = Path(row["path"])
        assert path.parent == tmp_path / "scenes" / "images"
        assert row["sha256"] == hash_file(path)
        assert row["parents"] == [row["sha256"]]
        assert (row["width"], row["height"]) == (96, 96)
        assert Image.open(path).size == (96, 96)
    assert set(dataset.boxes["image_id"]) == set(dataset.images["image_id"])
    assert (tmp_path / "scenes" / "contact-sheet.jpg").is_file()


def test_layouts_and_materials_are_balanced(tmp_path):
    counts = run_simulate(tmp_path, n=64).images.group_by("scene", "material").len()
    assert counts["len"].to_list() == [2] * 32


def test_images_depend_only_on_seed_domain_and_index(tmp_path):
    def compute_hashes(name, **settings):
        return run_simulate(tmp_path, name, **settings).images["sha256"].to_list()

    expected_hashes = compute_hashes("default")
    assert compute_hashes("longer", n=9, threads=3)[:4] == expected_hashes
    assert set(compute_hashes("other_seed", seed=1)).isdisjoint(expected_hashes)
    assert set(compute_hashes("field", domain="field")).isdisjoint(expected_hashes)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (None, ["pile"] * 4),
        (("post",), ["post"] * 4),
        (("timber", "H-beam", "Steel", "concrete"), ["Steel", "concrete", "H-beam", "timber"]),
    ],
)
def test_boxes_have_the_classes_of_the_study(tmp_path, classes, expected):
    boxes = run_simulate(tmp_path, classes=classes).boxes
    assert boxes.unique(["image_id", "class"], maintain_order=True)["class"].to_list() == expected


def test_unsupported_classes_are_rejected(tmp_path):
    with pytest.raises(UserError, match=r"cat.*dog.*classes: \[pile\]"):
        run_simulate(tmp_path, classes=("cat", "dog"))


@pytest.mark.parametrize("domain", DOMAINS)
def test_boxes_are_tight_around_the_visible_pile_pixels(monkeypatch, domain):
    def draw_pile_in_unique_color(canvas, pile, instance_id, material, sun_direction, rng):
        draw_pile(canvas, pile, instance_id, material, sun_direction, rng)
        scene_pixels = canvas.pixels.copy()
        canvas.pixels[:] = 0
        draw_pile(canvas, pile, instance_id, material, sun_direction, np.random.default_rng(0))
        canvas.pixels[:] = np.where(canvas.pixels.any(2, keepdims=True), (255, 0, instance_id), scene_pixels)

    monkeypatch.setattr(simulation, "draw_pile", draw_pile_in_unique_color)
    monkeypatch.setattr(simulation, "OVERSAMPLING", 1)
    monkeypatch.setattr(simulation, "_apply_camera_effects", lambda pixels, *_: pixels)
    for index in range(32):
        scene = simulate_scene(domain, 3, index, 256)
        for instance_id, xyxy in enumerate(to_xyxy(scene.cxcywh) * 256, 1):
            ys, xs = np.nonzero((scene.pixels == (255, 0, instance_id)).all(2))
            assert xyxy == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1)


@given(
    domain=st.sampled_from(DOMAINS),
    seed=st.integers(0, 2**32 - 1),
    index=st.integers(0, 10_000),
    size=st.sampled_from([64, 97, 256]),
)
def test_every_scene_has_separate_piles_and_an_unambiguous_largest(domain, seed, index, size):
    boxes = simulate_scene(domain, seed, index, size).cxcywh
    areas = boxes[:, 2:].prod(1)
    assert 1 <= len(boxes) <= 6
    assert (areas[1:] * 1.25 < areas[0]).all()
    assert to_xyxy(boxes).min() >= 0
    assert to_xyxy(boxes).max() <= 1
    assert boxes[:, 2:].min() > (0.06 if domain == "render" else 0.035)
    assert np.triu(compute_iou_matrix(boxes, boxes), 1).max() < 0.1


def test_field_scenes_have_smaller_piles_and_more_clutter():
    def measure_domain(domain):
        scenes = [simulate_scene(domain, 0, index, 128) for index in range(32)]
        median_area = np.median(np.vstack([scene.cxcywh for scene in scenes])[:, 2:].prod(1))
        edge_densities = [cv2.Canny(scene.pixels, 40, 80)[scene.instance_map[::2, ::2] == 0].mean() for scene in scenes]
        return median_area, np.mean(edge_densities)

    render_area, render_edge_density = measure_domain("render")
    field_area, field_edge_density = measure_domain("field")
    assert field_area < 0.7 * render_area
    assert field_edge_density > 1.3 * render_edge_density


@pytest.mark.parametrize("domain", DOMAINS)
def test_scenes_of_one_layout_and_material_share_no_texture(domain):
    def extract_texture(seed, index):
        gray = simulate_scene(domain, seed, index, 128).pixels.mean(2)
        return (gray - cv2.GaussianBlur(gray, (0, 0), 2)).ravel()

    textures = [extract_texture(seed, index) for seed in range(4) for index in (1, 33, 65)]
    assert max(np.corrcoef(first, second)[0, 1] for first, second in combinations(textures, 2)) < 0.4
