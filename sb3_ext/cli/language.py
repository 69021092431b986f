"""The `language` command, whose own commands read instructions and make models that shape rewards."""

import argparse
import json
import sys
import warnings
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from sb3_ext.cli.agents import add_model_arguments, add_play_arguments, playback, video_rendering
from sb3_ext.cli.flags import PAIRS, Commands, add_command, add_described, number
from sb3_ext.errors import InputError
from sb3_ext.tables import text_table

_DESCRIPTION = """\
Read an instruction as a plan, watch an agent follow it, or make a model that shapes rewards from a sentence.

examples:
  sb3-ext language plan "get the key, then unlock the door" --events minigrid
  sb3-ext language trace logs/ppo/MiniGrid-UnlockPickup-v0_1 --video episode.gif
  sb3-ext language demos --env BabyAI-GoToLocal-v0 --episodes 2000 --out demos.jsonl
  sb3-ext language train demos.jsonl --out models/goto
"""


def add_language(commands: Commands) -> None:
    own = add_described(commands, "language", _DESCRIPTION).add_subparsers(metavar="COMMAND", required=True)
    for add in (_add_plan, _add_trace, _add_train, _add_probe, _add_import, _add_demos):
        add(own)


def _add_plan(commands: Commands) -> None:
    add = add_command(commands, "plan", _plan).add_argument
    add("text", metavar="TEXT")
    add("--events", required=True, metavar="SET", help="minigrid, montezuma, or the import path of your own")
    add("--sentence-model", metavar="NAME", help="the sentence-transformers model for paraphrases")
    add("--json", action="store_true")


def _plan(args: argparse.Namespace) -> None:
    """Print the plan that an instruction is read as.

    example:
      sb3-ext language plan "open the door once you have the key, and avoid the lava" --events minigrid
    """
    from sb3_ext.language.instruction_reward import read_instruction

    plan = read_instruction(args.text, args.events, sentence_model=args.sentence_model)
    print(json.dumps(plan.to_dict()) if args.json else plan)


def _add_trace(commands: Commands) -> None:
    trace = add_command(commands, "trace", _trace)
    trace.add_argument("run", metavar="RUN", help="a run whose entry has `language` with `events`")
    trace.add_argument("--video", type=Path, metavar="FILE", help="an .mp4 or a .gif, with the plan as a checklist")
    trace.add_argument("--fps", type=number(float, 0.1), help="of the video (default: the env's)")
    trace.add_argument("--json", action="store_true")
    add_model_arguments(trace)
    add_play_arguments(trace)


def _trace(args: argparse.Namespace) -> None:
    """Play one episode, and show on each step what happened, the stage and what was paid.

    example:
      sb3-ext language trace logs/ppo/MiniGrid-UnlockPickup-v0_1 --video episode.gif
    """
    from sb3_ext.runs.playback import trace_episode

    if args.video:
        _check_output(args.video, is_folder=False)
    played = playback(args, **video_rendering(args))
    manner = {"deterministic": args.deterministic, "epsilon": args.epsilon, "seed": args.seed}
    with closing(played.env):
        plan, steps = trace_episode(played, args.video, args.fps, **manner)
    if args.json:
        print(json.dumps({"plan": plan.to_dict(), "steps": [step._asdict() for step in steps]}))
        return
    n_stages = len(plan.stages)
    rows = [
        (count, json.dumps(action), f"{passed}/{n_stages}", f"{paid:+.3f}", f"{reward:+.3f}", ", ".join(events))
        for count, action, events, passed, paid, reward in steps
    ]
    print(f"{plan}\n\n{text_table(['step', 'action', 'stage', 'paid', 'reward', 'events'], rows, right=range(5))}")
    paid, reward = sum(step.paid for step in steps), sum(step.reward for step in steps)
    print(f"\nPassed {steps[-1].stages_passed} of {n_stages} stages. Paid {paid:+.3f}; true return {reward:.3f}.")
    if args.video:
        print(f"Wrote {args.video}")


def _add_train(commands: Commands) -> None:
    add = add_command(commands, "train", _train).add_argument
    add("data", nargs="+", metavar="DATA", help="JSON Lines or CSV with text and actions or observations")
    add("--out", required=True, type=Path, metavar="MODEL", help="the folder to write")
    add("--kind", choices=["actions", "observations"], help="default: observations, if the rows have them")
    add(
        "--recipe", choices=["swapped", "paper"], default="swapped", help="paper: random-vector negatives, no-ops count"
    )
    add("--word-vectors", metavar="FILE", help="fixed word vectors in GloVe's format, instead of learned ones")
    add("--sentence-model", metavar="NAME", help="a sentence-transformers model, instead of a GRU")
    add("--actions", metavar="NAMES", help="atari, a count, or names with commas; default: from the data")
    add("--steps", type=number(int, 1), default=1200, help="gradient steps (default: %(default)s)")
    add("--seed", type=number(int, 0), default=0)
    add("--json", action="store_true", help="print the accuracies as JSON")


def _train(args: argparse.Namespace) -> None:
    """Train a model that tells whether a trajectory fits a sentence.

    example:
      sb3-ext language train clips.jsonl --out models/learn
    """
    from sb3_ext.language.learned.data import read_clips
    from sb3_ext.language.learned.models import save_model
    from sb3_ext.language.learned.training import TrainingOptions, train_model

    _check_output(args.out, is_folder=True)
    names = ["kind", "recipe", "word_vectors", "sentence_model", "actions", "steps", "seed"]
    options = TrainingOptions(**{name: getattr(args, name) for name in names}, show_progress=True)
    model = train_model(read_clips(args.data), options)
    save_model(model, args.out)
    card = model.card
    if args.json:
        print(json.dumps({"kind": card.kind, "actions": card.action_names} | card.held_out))
        return
    if card.kind == "actions":
        print(f"Actions (set them with --actions): {', '.join(card.action_names)}")
    rows = [
        (f"  {label}", f"{card.held_out[key]:.1%}", f"{card.held_out[f'blind_{key}']:.1%}")
        for key, label in [("true_vs_swapped", "true against swapped sentence"), ("all_pairs", "the paper's pairs")]
        if key in card.held_out
    ]
    print(text_table(["Held-out accuracy", "model", "sentence-blind"], rows, right=[1, 2]))
    print(f"Saved to {args.out}")


def _add_probe(commands: Commands) -> None:
    add = add_command(commands, "probe", _probe).add_argument
    add("model", metavar="MODEL")
    add("--instruction", required=True, metavar="TEXT")
    add("--json", action="store_true")


def _probe(args: argparse.Namespace) -> None:
    """Show which actions a sentence rewards: the potential's rank correlation with each action's frequency.

    example:
      sb3-ext language probe models/learn --instruction "climb down the ladder"
    """
    from sb3_ext.language.learned.models import load_model, probe

    model = load_model(args.model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        correlations = probe(model, args.instruction).tolist()
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    names = model.card.action_names
    if args.json:
        print(json.dumps({"instruction": args.instruction, "actions": names, "spearman": correlations}))
        return
    ranked = sorted(zip(correlations, names, strict=True), reverse=True)
    print(text_table(["", ""], [(name, f"{correlation:+.2f}") for correlation, name in ranked]))


def _add_import(commands: Commands) -> None:
    add = add_command(commands, "import", _import).add_argument
    add("folder", type=Path, metavar="FOLDER", help="holds annotations.txt, action_labels.txt and ckpt-*.npy")
    add("--out", required=True, type=Path, metavar="DIR", help="receives clips.jsonl and tasks.jsonl")


def _import(args: argparse.Namespace) -> None:
    """Convert the files of LEARN's authors (github.com/prasoongoyal/rl-learn) to a data file and a task file.

    example:
      sb3-ext language import rl-learn --out data/learn
    """
    from sb3_ext.language.learned.data import import_clips, import_tasks

    _check_output(args.out, is_folder=True)
    (clips, left_out), tasks = import_clips(args.folder), import_tasks(args.folder)
    written = _write_rows(args.out / "clips.jsonl", clips, "no sentence has both actions and a room")
    print(f"{args.out / 'clips.jsonl'}: {written} rows; {left_out} left out (blank, no actions, or across two rooms)")
    if tasks:
        _write_rows(args.out / "tasks.jsonl", (task.model_dump() for task in tasks), "")
    print(f"{args.out / 'tasks.jsonl'}: {len(tasks)} tasks" if tasks else "No ckpt-*.npy files, so no task file")


def _add_demos(commands: Commands) -> None:
    add = add_command(commands, "demos", _demos).add_argument
    add("--env", help="with --agent, the default is the env that it was trained on")
    add("--env-kwargs", default=[], **PAIRS)
    add("--agent", metavar="RUN", help="a run folder or a .zip; default: the BabyAI bot")
    add("--trust", action="store_true", help="let the agent's files name classes outside the known libraries")
    add("--instruction", metavar="TEXT", help="default: the env's mission")
    add("--episodes", type=number(int, 1), default=1000, help="how many to play (default: %(default)s)")
    add("--min-return", type=float, default=-float("inf"), help="drop episodes below it, besides those that fail")
    add("--seed", type=number(int, 0), default=0)
    add("--out", required=True, type=Path, metavar="FILE")


def _demos(args: argparse.Namespace) -> None:
    """Record demonstrations by the BabyAI bot or by a trained agent.

    examples:
      sb3-ext language demos --env BabyAI-GoToLocal-v0 --episodes 2000 --out demos.jsonl
      sb3-ext language demos --agent logs/ppo/MyEnv-v0_1 --instruction "open the door" --out door.jsonl
    """
    from tqdm import tqdm

    from sb3_ext.language.learned.demos import play_episodes
    from sb3_ext.runs.playback import demonstrator

    _check_output(args.out, is_folder=False)
    venv, act = demonstrator(args.env, args.env_kwargs, args.agent, args.trust, args.seed)
    try:
        episodes = tqdm(play_episodes(venv, act, args.episodes, args.instruction), total=args.episodes, delay=1)
        kept = (row for row in episodes if row and row["return"] >= args.min_return)
        written = _write_rows(args.out, kept, f"none of the {args.episodes} episodes succeeded")
    finally:
        venv.close()
    print(f"{args.out}: kept {written} of {args.episodes} episodes")


def _write_rows(path: Path, rows: Iterable[object], why_empty: str) -> int:
    """Write `rows` as JSON Lines and return their number. With none, write nothing and say `why_empty`."""
    from sb3_ext.storage.files import atomic_write

    count = 0
    with atomic_write(path) as file:
        for row in rows:
            file.write(json.dumps(row, separators=(",", ":")).encode() + b"\n")
            count += 1
        if not count:
            raise InputError(f"{why_empty}, so {path} was not written")
    return count


def _check_output(path: Path, is_folder: bool) -> None:
    """Refuse a path that cannot be written, before the work and not after it."""
    existing = next(place for place in [path, *path.absolute().parents] if place.exists())
    if existing.is_dir() != (is_folder or existing != path):
        raise InputError(f"cannot write {path}: {existing} is a {'folder' if existing.is_dir() else 'file'}")
