import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_ext.cli import main
from sb3_ext.envs.montezuma import read_tasks
from sb3_ext.language.learned.models import save_model
from tests.language.toys import rows, toy_model

ROOT = Path(__file__).parents[2]
LEARN = ROOT.parent / "shared/data/learn"


def language(*arguments):
    return main(["language", *map(str, arguments)])


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clips.jsonl").write_text("\n".join(map(json.dumps, rows())))


@pytest.mark.parametrize("encoder", [[], ["--word-vectors", "vectors.txt"]])
def test_train_then_probe(capsys, encoder):
    Path("vectors.txt").write_text("walk 0 0 1\nleft 1 0 0\nright 0 1 0\nport 0.9 0 0.1\n")
    assert (
        language("train", "clips.jsonl", "--out", "m", "--steps", 50, "--actions", "noop,west,east,jump", *encoder) == 0
    )
    output = capsys.readouterr()
    accuracy, blind = (float(word[:-1]) for word in output.out.split() if word.endswith("%"))
    assert accuracy > 90 and blind == 50
    assert "50/50" in output.err
    assert sorted(path.name for path in Path("m").iterdir()) == ["model.json", "weights.safetensors"]
    assert language("probe", "m", "--instruction", "Walk port!" if encoder else "Walk LEFT.", "--json") == 0
    _, west, east, _ = json.loads(capsys.readouterr().out)["spearman"]
    assert west > 0.3 > -0.3 > east


def test_the_papers_negatives_flatter_a_model_that_ignores_the_sentence(capsys):
    assert language("train", "clips.jsonl", "--out", "m", "--steps", 200, "--recipe", "paper", "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["all_pairs"] > scores["blind_all_pairs"] > 0.6 > scores["blind_true_vs_swapped"]


def test_probe_warns_on_standard_error_and_keeps_the_instruction_as_text(capsys):
    save_model(toy_model(), "m")
    assert language("probe", "m", "--instruction", text := '=cmd("<b>{0}%s")', "--json") == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["instruction"] == text
    assert output.err.startswith("warning: ") and "'cmd'" in output.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.jsonl --out m", "cannot read missing.jsonl"),
        ("train clips.jsonl --out clips.jsonl", "is a file"),
        ("train clips.jsonl --out m --kind observations", "clips.jsonl:1: the row has no 'observations'"),
        ("train clips.jsonl --out m --word-vectors a --sentence-model b", "not both"),
        ("probe . --instruction go", "not a language model"),
        ("import . --out m", "has no action_labels.txt"),
        ("demos --out m", "give --env"),
        ("demos --env CartPole-v1 --out m", "only BabyAI"),
        ("demos --env BabyAI-GoToObj-v0 --episodes 2 --min-return 5 --out m", "none of the 2 episodes"),
    ],
)
def test_bad_input_is_one_message_and_writes_nothing(capsys, command, message):
    assert language(*command.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert os.listdir() == ["clips.jsonl"]  # noqa: PTH208


def test_the_bot_ends_each_demonstration_facing_its_target():
    from sb3_ext.language.minigrid import caption_view

    assert language("demos", "--env", "BabyAI-GoToObj-v0", "--episodes", 5, "--out", "demos.jsonl") == 0
    demos = read_rows("demos.jsonl")
    assert len(demos) == 5
    for demo in demos:
        assert len(demo["observations"]) == len(demo["actions"]) + 1
        assert demo["action_names"][:3] == ["left", "right", "forward"]
        assert caption_view(demo["observations"][-1]) == f"{demo['text'].removeprefix('go to ')} is near"


def test_import_follows_the_authors_formats(capsys):
    Path("action_labels.txt").write_text("249/clip_2.mp4  0 3 3\n249/clip_30.mp4  5 5\n249/clip_22.mp4  1\n")
    lines = ["249/100-250.mp4\tGo right", "", "249/1500-1650.mp4\tdown", "249/1100-1250.mp4\tbetween two rooms"]
    Path("annotations.txt").write_text("\ufeff" + "\r\n".join(lines))
    assert language("import", ".", "--out", "out") == 0
    assert [list(row.values()) for row in read_rows("out/clips.jsonl")] == [
        ["Go right", "train", "249", "249/100", [0, 3, 3]],
        ["down", "valid", "249", "249/1500", [5, 5]],
    ]
    Path("annotations.txt").write_text("\n".join([*lines, "no clip here"]))
    assert language("import", ".", "--out", "out") == 2
    assert "annotations.txt:5" in capsys.readouterr().err


@pytest.mark.skipif(not LEARN.exists(), reason="needs the LEARN data in ../shared/data/learn")
def test_import_reproduces_the_reference_files():
    assert language("import", LEARN / "authors", "--out", "out") == 0
    assert read_rows("out/clips.jsonl") == [
        row | {"text": row["text"].strip()} for row in read_rows(LEARN / "clips.jsonl")
    ]
    ours, reference = (
        [task.model_dump(exclude={"descriptions"}) for task in read_tasks(folder / "tasks.jsonl").values()]
        for folder in (Path("out"), LEARN)
    )
    assert ours == reference


def test_the_example_runs_from_an_empty_folder():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    short = ["-n", "64", "--eval-freq", "-1", "-params", "n_steps:8", "batch_size:64", "engine:'torch'"]
    environment = os.environ | {"PATH": path, "EPISODES": "30", "MODEL_STEPS": "5"}
    subprocess.run([ROOT / "examples/language/run.sh", *short], env=environment, check=True, timeout=300)
    assert "shaping/spearman/forward" in Path("logs/ppo/BabyAI-PutNextLocal-v0_1/metrics.jsonl").read_text()
