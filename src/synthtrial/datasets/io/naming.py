"""Parses the names of files and directories: their role, their split, and the image that they are a copy of."""

import re
import unicodedata
from functools import lru_cache
from pathlib import Path

from synthtrial.datasets.io.split_names import get_split_family, parse_exact_split

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in [
        "jpg",
        "jpeg",
        "jfif",
        "mpo",
        "png",
        "bmp",
        "webp",
        "tif",
        "tiff",
        "gif",
        "ppm",
        "pgm",
        "jp2",
        "avif",
        "heic",
        "heif",
        "dng",
    ]
)
NAMING_SUFFIXES = frozenset({".json", ".jsonl", ".xml", ".csv", ".tsv"})  # of annotation files that name their images
LABEL_SUFFIXES = NAMING_SUFFIXES | {".txt", ".parquet", ".arrow"}
YAML_SUFFIXES = frozenset({".yaml", ".yml"})
IMAGE_WORDS = frozenset(["image", "images", "img", "imgs", "jpegimages", "color", "rgb", "photos", "pictures"])
FORMAT_WORDS = frozenset({"yolo", "voc", "coco", "labelme"})
LABEL_WORDS = FORMAT_WORDS | {
    "label",
    "labels",
    "annotation",
    "annotations",
    "ann",
    "anns",
    "annots",
    "json",
    "jsons",
    "xml",
    "xmls",
    "txt",
    "labeltxt",
}
ROLE_WORDS = IMAGE_WORDS | LABEL_WORDS | {"instances", "imagesets"}
SPLIT_FILLERS = frozenset({"obj", "data", "set"})
SPLIT_WORD = re.compile(r"(trainval|train(ing)?|val(id(ation)?)?|test(ing)?)\d*")
ROLE_PATTERN = "|".join(sorted(IMAGE_WORDS | LABEL_WORDS))
SPLIT_STEM = r"(?:train|val|test|dev|eval|holdout)(?:ing|id|idation|s)?\d*"
COMPOUND_WORD = re.compile(rf"({SPLIT_STEM})({ROLE_PATTERN})|({ROLE_PATTERN})({SPLIT_STEM})")
CLASS_LIST = re.compile(r"_?(classes|labels|labelmap)\.txt|.*\.(names|labels)|notes\.json")
DOCUMENTATION_FILE = re.compile(r"(readme|licen[cs]e|copying|source|citation)([._-].*)?|prompts\.json")
ROBOFLOW_COPY = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp))?\.rf\.[0-9a-z]{6,}", re.IGNORECASE)

# `walk_mp4-12` as Roboflow names frames, `walk.mp4_0012`, `clip3_frame12` and `video_3/0012`.
VIDEO_FRAME = re.compile(
    r"(.*[._](?:mp4|mov|avi|mkv|webm|m4v|mpe?g|wmv)|(?:.*[\W_])?(?:video|vid|clip)[-_ ]?\d+)"
    r"[-_ ./#](?:frame|f|t)?[-_ =]?\d+",
    re.IGNORECASE,
)


def normalize_name(text: str) -> str:
    """Returns `text` for comparison. macOS decomposes accents in file names, and spreadsheets replace spaces."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def get_suffix(name: str) -> str:
    """Returns the last suffix of the file name `name` in lower case, with its dot."""
    return name[name.rfind(".") :].lower() if "." in name else ""


def is_image(name: str) -> bool:
    """Returns whether the file name `name` has an image's suffix."""
    return get_suffix(name) in IMAGE_SUFFIXES


def get_image_stem(name: str) -> str:
    """Returns `name` without its suffix, if that is an image's: `130267.000000` is a stem already."""
    return name[: name.rfind(".")] if is_image(name) else name


def list_possible_stems(name: str) -> list[str]:
    """Returns the normalized stems that `name` may refer to: `a.webp` is the stem of `a.webp.jpg`, or an image."""
    return list(dict.fromkeys([normalize_name(name), normalize_name(get_image_stem(name))]))


def is_description(name: str) -> bool:
    """Returns whether a file called `name` may state a dataset's class names, prompts, license or source."""
    name = name.lower()
    return get_suffix(name) in YAML_SUFFIXES or bool(
        CLASS_LIST.fullmatch(name) or (DOCUMENTATION_FILE.fullmatch(name) and not is_image(name))
    )


def split_words(name: str) -> list[str]:
    """Returns the runs of letters and digits in the normalized `name`."""
    return re.findall(r"[^\W_]+", normalize_name(name))


def get_directory_words(name: str) -> list[str]:
    """Returns the words of `name`, with a compound of a split and a role, such as `TrainImages`, as two."""
    parts: list[str] = []
    for word in split_words(name):
        match = COMPOUND_WORD.fullmatch(word)
        parts += filter(None, match.groups()) if match else [word]
    return parts


@lru_cache(maxsize=4096)
def strip_role_words(name: str) -> str:
    """Returns the directory name `name` without its role: `train_images` and `train_labels` are both `train`."""
    return "_".join(word for word in get_directory_words(name) if word not in ROLE_WORDS)


@lru_cache(maxsize=4096)
def get_directory_key(directory: Path) -> tuple[str, ...]:
    """Returns a key for `directory` that is equal for a directory of images and the directory of their labels."""
    return tuple(filter(None, map(strip_role_words, directory.parts)))


@lru_cache(maxsize=4096)
def parse_split_name(name: str, allow_extra_words: bool = False, conventional_only: bool = False) -> str | None:
    """Returns the split in the directory or file name `name`: a spelling of train, val or test.

    `allow_extra_words` also accepts `test_night` and `waste_train` and, unless `conventional_only`, `holdout` and
    `TrainSet`.
    """
    words = [word for word in split_words(name) if word not in ROLE_WORDS and word not in SPLIT_FILLERS]
    if words and SPLIT_WORD.fullmatch(words[0]) and (allow_extra_words or len(words) == 1):
        return "_".join(words)
    if allow_extra_words and words and SPLIT_WORD.fullmatch(words[-1]):
        return words[-1]
    return parse_exact_split("_".join(words)) if allow_extra_words and not conventional_only else None


def has_split_conflict(first: str | None, second: str | None) -> bool:
    """Returns whether `first` and `second` are different splits. `val` and `valid2017` are not, and None never is."""
    return bool(first and second and get_split_family(first) != get_split_family(second))


@lru_cache(maxsize=4096)
def get_dataset_root(directory: Path) -> Path:
    """Returns the root of the dataset that contains `directory`, such as `train/images` or `ImageSets/Main`."""
    while directory.name and (
        not strip_role_words(directory.name)
        or parse_split_name(strip_role_words(directory.name))
        or normalize_name(directory.parent.name) in ("images", "labels", "imagesets")
    ):
        directory = directory.parent
    return directory


@lru_cache(maxsize=4096)
def get_directory_split(directory: Path, root: Path) -> str | None:
    """Returns the split that `directory` or its nearest parent names. At and above `root`, only plain names count."""
    dataset_root = get_dataset_root(root if directory.is_relative_to(root) else directory)
    while directory != dataset_root:
        is_below_root = directory != root and directory.is_relative_to(root)
        split = parse_split_name(directory.name, allow_extra_words=is_below_root)
        if split:
            return split
        directory = directory.parent
    return None


def split_path(path_text: str) -> tuple[str, ...]:
    """Returns the parts of `path_text`, which was written on any operating system."""
    return tuple(part for part in path_text.strip().replace("\\", "/").split("/") if part not in ("", "."))


@lru_cache(maxsize=4096)
def get_roboflow_export_root(directory: Path) -> Path:
    """Returns `directory` without a final `train/images`, `train` or `images/train`, or the like for other splits."""
    for _ in range(2):
        if directory.name.lower() == "images" or parse_split_name(directory.name):
            directory = directory.parent
    return directory


def parse_roboflow_source(stem: str) -> str | None:
    """Returns the stem of the uploaded image if `stem` is that of a copy that Roboflow exported, and otherwise None."""
    match = ROBOFLOW_COPY.match(stem)
    return match[1] if match else None
