import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_ext.errors import InputError
from sb3_ext.storage.records import decode_text

STARTS = st.sampled_from(
    ["CartPole-v1:\n  # ", "# My own settings ", '{"text": "go to ', "text;actions\r\ngo ", "climb down the "]
)
ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))
WESTERN = st.lists(
    st.sampled_from(["café", "naïve", "größe", "don\u2019t", "5€", "ÉTÉ", "left", "key: 1", "\n"]), max_size=30
).map(" ".join)


@given(ANY_TEXT, st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]))
def test_any_text_with_a_byte_order_mark_is_read_exactly(text, encoding):
    assert decode_text(f"\ufeff{text}".encode(encoding), "f") == text


@settings(max_examples=300)
@given(STARTS | st.sampled_from(["", "# 🚀 ", "# → ", "É"]), ANY_TEXT)
def test_any_utf_8_is_read_exactly(start, rest):
    assert decode_text((start + rest).encode(), "f") == start + rest


@given(STARTS, WESTERN, st.sampled_from(["cp1252", "utf-16-le", "utf-16-be"]))
def test_western_text_without_a_mark_is_read_exactly(start, rest, encoding):
    assert decode_text((start + rest).encode(encoding), "f") == start + rest


def test_what_fits_no_encoding_is_refused_by_name():
    with pytest.raises(InputError, match=r"f\.yml is not a text file"):
        decode_text(b"a: \x81\x8d", "f.yml")
