from synthtrial.audit.fixes import KINDS_BY_FIX_KEY, get_fix_key
from synthtrial.study.reading import Read


def test_fix_keys_are_study_keys():
    assert set(KINDS_BY_FIX_KEY) - set(Read.model_fields) == {"leakage"}


def test_kind_gives_the_fix_key():
    assert get_fix_key("unknown_class") == "class_map"
    assert get_fix_key("leak") == "leakage"
    assert get_fix_key("overhang") is None
