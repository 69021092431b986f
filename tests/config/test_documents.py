import codecs
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_ext.config.documents import PYTHON_OBJECT, dump_yaml, parse_document, read_document
from sb3_ext.config.overrides import parse_assignments
from sb3_ext.errors import InputError

TEXT = "# café\nA:\n  rate: 1e-4\n  count: 5e4\n  big: 50_000\n  flags: [yes, True, off]\n  nothing: None\n"
CLEAN = {"A": {"rate": 0.0001, "count": 50000, "big": 50000, "flags": [True, True, False], "nothing": None}}


def read(tmp_path, contents):
    (path := tmp_path / "f.yml").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_document(path)


@pytest.mark.parametrize(
    "contents",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \t\n").encode(),
        TEXT.replace("  ", "\N{NO-BREAK SPACE}" * 2).encode(),
        *(TEXT.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, contents):
    document = read(tmp_path, contents)
    assert document.data == CLEAN and type(document.data["A"]["count"]) is int
    assert document.lines["A", "big"] == 5


def test_a_merged_key_has_the_line_where_it_was_written(tmp_path):
    document = read(tmp_path, "A: &a\n  x: 1\n  y: 2\nB: &b {x: 9, z: 3}\nC:\n  <<: [*a, *b]\n  y: 5\n")
    assert document.data["C"] == {"x": 1, "y": 5, "z": 3}
    assert [document.lines["C", key] for key in "xyz"] == [2, 7, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A:\n  x: 1\n  x: 2\n", r"f.yml:3: duplicate key 'x', first given on line 2"),
        ("A:\n  x: 1\n\ty: 2\n", r"f.yml:3: a tab"),
        ("A:\n  x: [1, 2\n  y: 3\n", r"f.yml:3: not valid YAML"),
        ("A:\n  x: !!python/object/apply:os.getpid []\n", r"f.yml:2: the tag !!python/object/apply:os.getpid"),
        ("A:\n  x: !!float many\n", r"f.yml:2: 'many' is not a valid float"),
        ("A: &a\n  x: *a\n", r"f.yml:2: \*a must come after"),
        ("A:\n  <<: 3\n", r"f.yml:2: expected a mapping"),
        ("A: \x00\x01", r"not a text file"),
    ],
)
def test_faults_are_named_with_their_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


LAUGHS = "a0: &a0 [lol, lol]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 25))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("text", "message"),
    [("#" * 1_000_001, "at most 1 MB"), ("[" * 500_000, "32 deep"), (CHAIN, "32 deep"), (LAUGHS, "aliases expand")],
    ids=["size", "depth", "depth by aliases", "aliases"],
)
def test_limits_are_refused_quickly(tmp_path, text, message):
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
    assert time.process_time() - start < 2


def test_the_deepest_allowed_nesting_reads():
    assert parse_document("[" * 32 + "]" * 32, "f").data


def test_the_zoos_saved_config_is_read_as_data():
    text = (
        "!!python/object/apply:collections.OrderedDict\n- - - activation\n    - !!python/name:torch.nn.ReLU ''\n"
        "  - - train_freq\n    - !!python/tuple [1, episode]\n  - - noise\n    - !!python/object:a.B {x: 1}\n"
    )
    expected = {"activation": "torch.nn.ReLU", "train_freq": (1, "episode"), "noise": PYTHON_OBJECT}
    assert parse_document(text, "f", stored=True).data == expected


words = st.sampled_from(["1e-4", "None", "yes", "2020-01-01", "=", "<<"]) | st.text()
plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | words,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(words, inner),
    max_leaves=8,
)


@given(st.dictionaries(words, plain, min_size=1))
def test_what_is_dumped_reads_back(data):
    assert parse_document(dump_yaml(data), "f").data == data


def test_text_that_looks_like_something_else_stays_text():
    data = {"a": ["1e-4", "None", "yes", "<<", "a\N{NO-BREAK SPACE}b", "line\N{LINE SEPARATOR}break"]}
    assert parse_document(dump_yaml(data), "f").data == data


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("050000", 50000),
        ("-010", -10),
        ("0_10", 10),
        ("[064, 096]", [64, 96]),
        ("!!int 010", 10),
        ("010.5", 10.5),
        ("-.5", -0.5),
        ("0x10", 16),
        ("'010'", "010"),
        ("!!str 080", "080"),
        ("1:30", "1:30"),
        ("[16:9, 1:30.5]", ["16:9", "1:30.5"]),
        ("2024-01-02", "2024-01-02"),
        ("{on: off, no: 1, true: 2}", {"on": False, "no": 1, True: 2}),
    ],
)
def test_a_value_means_what_it_looks_like_in_a_file_and_in_a_flag(tmp_path, text, value):
    assert repr(read(tmp_path, f"x: {text}").data["x"]) == repr(value)
    if not text.startswith("!!"):
        assert repr(parse_assignments([f"x:{text}"])["x"]) == repr(value)


def test_text_that_a_run_stored_without_quotes_stays_text(tmp_path):
    for name in ("args.yml", "config.yml"):
        (tmp_path / name).write_text("log_folder: 0809\n")
        assert read_document(tmp_path / name).data == {"log_folder": "0809"}
    assert read(tmp_path, dump_yaml(["0809", "010", "-.5", "1:30"])).data == ["0809", "010", "-.5", "1:30"]
