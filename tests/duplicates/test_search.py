from functools import partial

import numpy as np
import pytest
from duplicates.generated_images import draw_scene
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.duplicates import search
from synthtrial.duplicates.features import Candidate, extract_features
from synthtrial.duplicates.search import DuplicateSearch


@pytest.fixture
def save_candidate(tmp_path):
    def save_image(image, *objects_cxcywh):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jpg"
        image.save(path, quality=90)
        return Candidate(hash_file(path), str(path), objects_cxcywh)

    return save_image


def find_matches(queries, references, threads=1):
    """Returns (query SHA-256, reference SHA-256, kind) for each match."""
    [matches] = DuplicateSearch(threads).find_matches([(queries, references)])
    return [(match.query_sha256, match.reference_sha256, match.kind) for match in matches]


def paste_region(background, region, position):
    composite = background.copy()
    composite.paste(region, position)
    return composite


def paste_center_crop(image, position):
    return paste_region(draw_scene(9), image.crop((90, 60, 170, 130)), position)


EDITS = {
    "re-encoded": (lambda image: image.quantize(64).convert("RGB"), "same_picture"),
    "halved": (lambda image: image.reduce(2), "same_picture"),
    "stretched": (lambda image: image.resize((640, 640)), "same_picture"),
    "letterboxed": (lambda image: ImageOps.pad(image, (300, 300)), "same_picture"),
    **{method.name: (partial(Image.Image.transpose, method=method), "same_picture") for method in Image.Transpose},
    "dark and gray": (lambda image: ImageEnhance.Brightness(image).enhance(0.4).convert("L"), "same_picture"),
    "rotated": (lambda image: image.rotate(12, Image.Resampling.BILINEAR), "same_picture"),
    "cropped and flipped": (lambda image: ImageOps.mirror(image.crop((60, 20, 220, 150))), "same_picture"),
    "panned": (lambda image: paste_region(draw_scene(9), image, (120, 0)), "overlap"),
    "pasted": (partial(paste_center_crop, position=(30, 100)), "pasted"),
    "pasted at the same position": (partial(paste_center_crop, position=(90, 60)), "pasted"),
}


@pytest.mark.parametrize("edit_name", EDITS)
def test_edited_image_matches_only_the_source(save_candidate, edit_name):
    apply_edit, expected_kind = EDITS[edit_name]
    references = [save_candidate(draw_scene(seed)) for seed in range(3)]
    edited = save_candidate(apply_edit(draw_scene(1)))
    unrelated = save_candidate(draw_scene(5))
    assert find_matches([edited, unrelated], references) == [(edited.sha256, references[1].sha256, expected_kind)]


def test_fixed_camera_images_match_only_if_their_objects_do(save_candidate):
    def save_frame(object_seed, position):
        box = ((position[0] + 20) / 256, (position[1] + 20) / 192, 40 / 256, 40 / 192)
        return save_candidate(paste_region(draw_scene(0), draw_scene(object_seed, (40, 40)), position), box)

    references = [save_frame(1, (30, 30)), save_frame(2, (150, 90))]
    empty_frame = save_candidate(draw_scene(0))
    assert find_matches([save_frame(3, (30, 30)), save_frame(4, (100, 120)), empty_frame], references) == []
    unlabeled_repeat = save_frame(2, (151, 90))._replace(objects_cxcywh=())
    matched_hashes = [reference_sha256 for _, reference_sha256, _ in find_matches([unlabeled_repeat], references)]
    assert matched_hashes == [references[1].sha256]


def test_shared_caption_is_not_a_pasted_region(save_candidate):
    caption = draw_scene(7, (256, 30))
    query = save_candidate(paste_region(draw_scene(1), caption, (0, 162)))
    reference = save_candidate(paste_region(draw_scene(2), caption, (0, 162)))
    assert find_matches([query], [reference]) == []


@pytest.mark.parametrize("noise_sigma", [0, 6])
def test_different_uniform_shapes_do_not_match(save_candidate, noise_sigma):
    rng = np.random.default_rng(0)
    candidates = []
    for index in range(60):
        image = Image.new("RGB", (160, 160), (90, 90, 90))
        top_left = rng.integers(5, 90, 2)
        size = rng.integers(25, 65, 2)
        draw = ImageDraw.Draw(image)
        draw_shape = draw.ellipse if index % 2 else draw.rectangle
        draw_shape([*top_left, *(top_left + size)], (230, 200, 40))
        pixels = (np.array(image) + rng.normal(0, noise_sigma, (160, 160, 1))).clip(0, 255).astype(np.uint8)
        candidates.append(save_candidate(Image.fromarray(pixels), (*(top_left + size / 2) / 160, *size / 160)))
    assert find_matches(candidates[:40], candidates[40:]) == []


def test_blank_and_tiny_images_match_nothing(save_candidate):
    sizes = [(1, 1), (3, 900), (2000, 2), (17, 17), (100, 100)]
    queries = [save_candidate(Image.new("RGB", size, "black")) for size in sizes]
    references = [save_candidate(Image.new("RGB", size, "white")) for size in sizes]
    assert find_matches(queries, references) == []
    assert find_matches(queries, []) == []
    assert find_matches([], references) == []


def test_matches_are_independent_of_threads_order_and_block_size(save_candidate, monkeypatch):
    panorama = draw_scene(0, (700, 128))
    frames = [save_candidate(panorama.crop((left, 0, left + 160, 128))) for left in range(0, 540, 60)]
    queries = frames[::2]
    references = frames[1::2]
    [expected] = DuplicateSearch(1).find_matches([(queries, references)])
    assert len(expected) == 8  # one for each pair of adjacent frames
    assert DuplicateSearch(4).find_matches([(references, queries), (queries[::-1], references[::-1])])[1] == expected
    monkeypatch.setattr(search, "BLOCK_SIZE", 2)
    assert DuplicateSearch(2).find_matches([(queries, references)]) == [expected]


def test_search_reads_every_image_once_and_compares_only_shortlisted_pairs(save_candidate, monkeypatch):
    candidates = [save_candidate(draw_scene(seed, (96, 96))) for seed in range(50)]
    loaded_candidates = []
    compared_pairs = []

    def record_extraction(candidate, **options):
        loaded_candidates.append(candidate)
        return extract_features(candidate, **options)

    monkeypatch.setattr(search, "extract_features", record_extraction)
    monkeypatch.setattr(search, "_compare_pair", lambda *arguments: compared_pairs.append(arguments))
    DuplicateSearch(1).find_matches([(candidates[:10], candidates[10:]), (candidates[:5], candidates[10:])])
    assert sorted(loaded_candidates) == sorted(candidates)
    assert 0 < len(compared_pairs) <= 10 * (search.KEYPOINT_CANDIDATE_COUNT + search.THUMBNAIL_CANDIDATE_COUNT)


def test_error_names_an_unreadable_file(save_candidate, tmp_path):
    missing = Candidate("0", str(tmp_path / "missing.jpg"))
    with pytest.raises(UserError, match=r"missing\.jpg"):
        find_matches([missing], [save_candidate(draw_scene(0))], threads=2)
