"""Names the image formats that are not decoded, so that an error gives its cause."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.naming import get_dataset_root, normalize_name, split_path

RAW = "camera RAW"
SUFFIXES_BY_FORMAT = {
    "HEIC": ".heic .heif .hif",
    "OpenEXR": ".exr",
    "DICOM": ".dcm .dicom .ima",
    RAW: ".dng .cr2 .cr3 .crw .nef .nrw .arw .raf .orf .rw2 .pef .srw",
    "headerless RAW": ".raw",
    "JPEG XL": ".jxl",
    "JPEG XR": ".jxr .wdp",
    "Radiance HDR or ENVI": ".hdr",
    "PFM": ".pfm",
    "NumPy array": ".npy .npz",
    "HDF5": ".h5 .hdf5",
    "MATLAB": ".mat",
    "NIfTI": ".nii .nii.gz",
    "NRRD": ".nrrd",
    "MetaImage": ".mha .mhd",
    "FITS": ".fits .fit .fts",
    "whole-slide": ".svs .ndpi .mrxs",
    "microscopy": ".czi .nd2 .lif .lsm",
    "NITF": ".ntf .nitf",
    "Photoshop": ".psd",
    "Targa": ".tga",
    "DDS": ".dds",
    "PNM": ".pnm .pbm .pam",
    "JPEG 2000 codestream": ".j2k .j2c .jpx",
    "SVG": ".svg",
}
FORMATS = {suffix: name for name, suffixes in SUFFIXES_BY_FORMAT.items() for suffix in suffixes.split()}
# These usually contain depth maps, poses or figures when they are beside decodable images.
AUXILIARY_FORMATS = {"OpenEXR", "PFM", "NumPy array", "HDF5", "MATLAB", "SVG"}
SIGNATURES = [
    (4, (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1"), "HEIC"),
    (0, (b"v/1\x01",), "OpenEXR"),
    (128, (b"DICM",), "DICOM"),
    (0, (b"\xff\x0a", b"\0\0\0\x0cJXL "), "JPEG XL"),
    (0, (b"\x93NUMPY",), "NumPy array"),
    (0, (b"#?RADIANCE", b"#?RGBE"), "Radiance HDR"),
    (4, (b"ftypcrx",), RAW),
]


def get_format_by_name(path: Path) -> str | None:
    """Returns the unsupported format that the suffix of `path` indicates."""
    return FORMATS.get("".join(path.suffixes[-2:]).lower()) or FORMATS.get(path.suffix.lower())


def detect_format(path: Path) -> str | None:
    """Returns the unsupported format that the first bytes of `path` show."""
    try:
        with path.open("rb") as stream:
            header = stream.read(132)
    except OSError:
        return None
    return next((name for offset, prefixes, name in SIGNATURES if header.startswith(prefixes, offset)), None)


def describe_format(format_name: str) -> str:
    """Returns the message for an image in the unsupported format `format_name`."""
    return (
        f"is in the {format_name} format, which is not supported. Convert such files to PNG or TIFF, which keep "
        "high bit depths, or `exclude` them."
    )


def find_unsupported_images(root: Path) -> list[Path]:
    """Returns the files below `root` that are in an unsupported format. DICOM files often have no suffix."""
    paths = []
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        paths += [Path(directory, name) for name in names if not name.startswith(".")]
    return sorted(path for path in paths if _identify_format(path))


def describe_unsupported_images(paths: Collection[Path]) -> Iterator[Finding]:
    """Yields one error for each format among `paths`."""
    first_paths: dict[str | None, Path] = {}
    for path in paths:
        first_paths.setdefault(_identify_format(path), path)
    for format_name, path in first_paths.items():
        yield Finding("error", "unsupported_format", path, None, describe_format(str(format_name)))


def explain_missing_images(root: Path, missing_names: Iterable[str]) -> Iterator[Finding]:
    """Yields errors for the files in an unsupported format around `root` that have one of `missing_names`."""
    names = {normalize_name(part) for name in missing_names for part in split_path(name)[-1:]}
    if not names:
        return
    names |= {name.rpartition(".")[0] for name in names}
    paths = [
        path
        for path in find_unsupported_images(get_dataset_root(root))
        if not names.isdisjoint(map(normalize_name, _get_stems(path)))
    ]
    yield from describe_unsupported_images(paths)


def report_skipped_images(images: Collection[Path]) -> Iterator[Finding]:
    """Yields a warning for files in unsupported formats that are beside `images` and are not named after one."""
    stems = {image.stem for image in images}
    skipped = [
        Path(directory, name)
        for directory in sorted({image.parent for image in images if image.parent.is_dir()})
        for name in sorted(os.listdir(directory))  # noqa: PTH208  # A Path for each file takes longer than the listing.
        if name[name.rfind(".") :].lower() in FORMATS and not name.startswith(".")
    ]
    skipped = [
        path
        for path in skipped
        if get_format_by_name(path) not in AUXILIARY_FORMATS and stems.isdisjoint(_get_stems(path))
    ]
    if skipped:
        message = (
            f"is in the {get_format_by_name(skipped[0])} format, which is not supported. {len(skipped)} such files "
            "are skipped. Convert them to PNG or TIFF to use them."
        )
        yield Finding("warning", "unsupported_format", skipped[0], None, message)


def _identify_format(path: Path) -> str | None:
    has_suffix = path.suffix[1:].isalnum() and not path.suffix[1:].isdigit()
    return get_format_by_name(path) if has_suffix or not path.is_file() else detect_format(path)


def _get_stems(path: Path) -> list[str]:
    return [path.name, path.stem, Path(path.stem).stem]
