import json

import numpy as np
import pytest

from sb3_ext.errors import InputError
from sb3_ext.language.learned.data import name_actions, read_clips, split_clips
from sb3_ext.language.learned.models import ModelCard
from sb3_ext.language.learned.training import ActionWindows, mirror_images, read_word_vectors
from sb3_ext.language.learned.trajectories import ATARI_ACTIONS
from tests.language.toys import rows

JSON_LINES = '{"text": "go left café", "actions": [4, 4, 0]}\n{"text": "dont jump", "actions": [1]}\n'


def read(tmp_path, content, name="data.jsonl"):
    if not isinstance(content, str | bytes):
        content = "\n".join(map(json.dumps, content))
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_clips([path])


@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES,
        "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
        JSON_LINES.encode("utf-16"),
        'text,actions\n"Go left, CAFÉ!","[4, 4, 0]"\nDon\u2019t jump.,1\n',
        "\ufeffActions ; Text\r\n4,4,0;go left, café\r\n;\r\n\r\n1.0;don't jump\r\n",
        "sep=;\nMy clips\n\ntext;actions;;\ngo left café;4 4 0;;\ndont jump;1\n".encode("cp1252"),
        "text\tactions\ngo left café\t4 4 0\ndont jump\t1",
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, content):
    clips = read(tmp_path, content, "data.txt")
    assert [(clip.sentence, clip.actions.tolist()) for clip in clips] == [
        ("go left café", [4, 4, 0]),
        ("dont jump", [1]),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"text": "go", ', "not valid JSON"),
        ("[1]", "one JSON object"),
        ('{"actions": [1]}', "no 'text'"),
        ('{"text": "...", "actions": [1]}', "empty"),
        ('{"text": "go"}', "no 'actions'"),
        *(
            (f'{{"text": "go", "actions": {bad}}}', "whole numbers")
            for bad in ["[]", "[-1]", "[1.5]", '"up"', "[1e9]", "{}"]
        ),
        ('{"text": "go", "observations": [[1], [1, 2]]}', "equally long"),
        ('{"text": "go", "observations": [[NaN]]}', "finite"),
        ('{"text": "go", "actions": [1], "split": "tarin"}', "train or valid"),
        ('{"text": "go", "actions": [1], "format": 2}', "data format 2"),
    ],
)
def test_a_malformed_row_is_named_by_its_line(tmp_path, row, message):
    with pytest.raises(InputError, match=f"data.jsonl:4: .*{message}"):
        read(tmp_path, f"{JSON_LINES}\n{row}")


def test_a_csv_line_number_counts_the_lines_inside_quotes(tmp_path):
    with pytest.raises(InputError, match=r"data\.csv:4: more cells"):
        read(tmp_path, 'text,actions\n"go\nleft",4\ngo, then jump,1\n', "data.csv")


def test_whole_groups_are_held_out_unless_the_rows_say_otherwise(tmp_path):
    train, test = split_clips(read(tmp_path, rows()), seed=0)
    assert (len(train), len(test)) == (32, 8)
    assert {clip.group for clip in train}.isdisjoint(clip.group for clip in test)
    marked = [row | {"split": "valid" if index < 3 else "Train"} for index, row in enumerate(rows())]
    assert [clip.clip for clip in split_clips(read(tmp_path, marked), seed=0)[1]] == ["row 0", "row 1", "row 2"]
    with pytest.raises(InputError, match=":41: the row has no 'split'"):
        split_clips(read(tmp_path, [*marked, *rows(1)]), seed=0)


def test_action_names(tmp_path):
    clips = read(tmp_path, JSON_LINES)
    assert name_actions(clips, None) == ["0", "1", "2", "3", "4"]
    assert name_actions(clips, "a, b,c,d,e") == list("abcde")
    assert name_actions(clips, "Atari") == list(ATARI_ACTIONS)
    with pytest.raises(InputError, match=":1: action 4 is outside the 3 actions"):
        name_actions(clips, "3")
    assert name_actions(read(tmp_path, [{"text": "jump left", "actions": [12]}]), None) == list(ATARI_ACTIONS)


@pytest.mark.parametrize(
    "names",
    [
        "turn left, don't move, pick up",
        " turn left;don't move ;pick up; ",
        "turn left | don't move | pick up",
        '["turn left", "don\'t move", "pick up"]',
        "['turn left', \"don't move\", 'pick up']",
        '"turn left" "don\'t move"  "pick up"',
    ],
)
def test_action_names_keep_their_spaces(tmp_path, names):
    clips = read(tmp_path, [{"text": "go", "actions": [2], "action_names": names}])
    assert name_actions(clips, None) == name_actions(clips, names) == ["turn left", "don't move", "pick up"]


def test_what_separates_action_names(tmp_path):
    clips = read(tmp_path, [{"text": "go", "actions": [1]}])
    assert name_actions(clips, "left  right up") == ["left", "right", "up"]
    assert name_actions(clips, '"left, fast", right') == ["left, fast", "right"]
    with pytest.raises(InputError, match="--actions: action 1 has no name"):
        name_actions(clips, "left,,right")


def test_windows_stay_inside_their_clip_and_need_five_moves(tmp_path):
    clips = [("up", [2, 0] * 6, "a"), ("wait", [0] * 8 + [4] * 4, "b"), ("down", [5] * 5, "c"), ("climb", [2] * 9, "a")]
    clips = read(tmp_path, [dict(zip(["text", "actions", "clip"], clip, strict=True)) for clip in clips])
    windows = ActionWindows(clips, ModelCard(kind="actions", action_names=ATARI_ACTIONS, text_size=1), "training")
    chosen, features = windows.sample(500, np.random.default_rng(0))
    assert set(chosen) == {0, 2, 3}
    np.testing.assert_array_equal(features[:, :18], np.eye(18)[np.where(chosen == 2, 5, 2)])
    assert set(windows.wrong_rows(np.zeros(50, int), np.arange(4), np.random.default_rng(0))) == {1, 2}


def test_mirroring_exchanges_left_and_right_in_words_and_actions(tmp_path):
    clips = read(
        tmp_path, [{"text": "jump left then up", "actions": [12, 4, 2, 6]}, {"text": "gauche", "actions": [4]}]
    )
    (mirrored,) = mirror_images(clips)
    assert (mirrored.sentence, mirrored.actions.tolist()) == ("jump right then up", [11, 3, 2, 7])


def test_word_vectors(tmp_path):
    (path := tmp_path / "vectors.txt").write_bytes(
        b"\xef\xbb\xbf3 2\r\nThe 1 2\r\n\r\n, 0 0\r\nthe 5 5\r\nat a@b.c 1 1\r\ngo 3 -4\r\n"
    )
    assert {word: vector.tolist() for word, vector in read_word_vectors(path, {"go"}).items()} == {
        "the": [1, 2],
        "go": [3, -4],
    }
    path.write_text("the 1 2\ngo 3\n")
    with pytest.raises(InputError, match=":2: expected a word and 2 numbers"):
        read_word_vectors(path, {"go"})
