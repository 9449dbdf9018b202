"""The study key that resolves each kind of finding, so that callers need not search messages for it."""

KINDS_BY_FIX_KEY = {
    "accept": ("animated_image", "label_collapse", "no_labels", "transparent"),
    "angle_unit": ("ambiguous_angle",),
    "box_format": ("swapped_corners",),
    "class_map": ("merged_classes", "unknown_class", "unnamed_class", "unused_class_map"),
    "exclude": (
        "blank_image",
        "duplicate",
        "duplicate_labels_differ",
        "exclude_unmatched",
        "manifest_mismatch",
        "missing_image",
        "side_pictures",
        "unsupported_format",
    ),
    "format": ("bad_row", "conflicting_labels", "unreadable_file"),
    "group": ("no_group",),
    "labels": ("no_annotation",),
    "leakage": ("leak", "unused_allowance"),
    "min_visibility": ("no_visibility",),
    "names": ("conflicting_names", "doubtful_names", "no_class_names", "unknown_class_id"),
    "pixel_range": ("different_pixel_ranges", "low_contrast", "unused_pixel_range"),
    "pixels_of": ("size_mismatch",),
}


def get_fix_key(kind: str) -> str | None:
    """Returns the study key that can resolve a finding of `kind`, or None if only a change to the data can.

    The key is `leakage` or a field of `Read`. A kind with several causes has the key that applies to most of them.
    """
    return next((key for key, kinds in KINDS_BY_FIX_KEY.items() if kind in kinds), None)
