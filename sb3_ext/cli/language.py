"""Make and inspect the models that shape rewards from a sentence.

example:
  sb3-ext language demos --env BabyAI-GoToLocal-v0 --episodes 2000 --out demos.jsonl
  sb3-ext language train demos.jsonl --out models/goto
"""

import argparse
import json
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from sb3_ext.cli._flag_kinds import PAIRS, number
from sb3_ext.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, function: Callable[[argparse.Namespace], None]) -> Callable[..., Any]:
        text = (function.__doc__ or "").replace("\n    ", "\n")
        subparser = commands.add_parser(
            name, help=text.partition("\n")[0], description=text, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        subparser.set_defaults(function=function)
        return subparser.add_argument

    add = command("train", _train)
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

    add = command("probe", _probe)
    add("model", metavar="MODEL")
    add("--instruction", required=True, metavar="TEXT")
    add("--json", action="store_true")

    add = command("import", _import)
    add("folder", type=Path, metavar="FOLDER", help="holds annotations.txt, action_labels.txt and ckpt-*.npy")
    add("--out", required=True, type=Path, metavar="DIR", help="receives clips.jsonl and tasks.jsonl")

    add = command("demos", _demos)
    add("--env", help="with --agent, the default is the env that it was trained on")
    add("--env-kwargs", default=[], **PAIRS)
    add("--agent", metavar="RUN", help="a run folder or a .zip; default: the BabyAI bot")
    add("--trust", action="store_true", help="let the agent's files name classes outside the known libraries")
    add("--instruction", metavar="TEXT", help="default: the env's mission")
    add("--episodes", type=number(int, 1), default=1000, help="how many to play (default: %(default)s)")
    add("--min-return", type=float, default=-float("inf"), help="drop episodes below it, besides those that fail")
    add("--seed", type=number(int, 0), default=0)
    add("--out", required=True, type=Path, metavar="FILE")


def run(args: argparse.Namespace) -> int:
    args.function(args)
    return 0


def _train(args: argparse.Namespace) -> None:
    """Train a model that tells whether a trajectory fits a sentence.

    example:
      sb3-ext language train clips.jsonl --out models/learn
    """
    from sb3_ext.language.data import read_clips
    from sb3_ext.language.model_files import save_model
    from sb3_ext.language.training import TrainingOptions, train_model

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
    print(f"{'Held-out accuracy':<32}{'model':>7}{'sentence-blind':>16}")
    for key, label in [("true_vs_swapped", "true against swapped sentence"), ("all_pairs", "the paper's pairs")]:
        if key in card.held_out:
            print(f"  {label:<30}{card.held_out[key]:>7.1%}{card.held_out[f'blind_{key}']:>16.1%}")
    print(f"Saved to {args.out}")


def _probe(args: argparse.Namespace) -> None:
    """Show which actions a sentence rewards: the potential's rank correlation with each action's frequency.

    example:
      sb3-ext language probe models/learn --instruction "climb down the ladder"
    """
    from sb3_ext.language.model_files import load_model
    from sb3_ext.language.probe import probe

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
    for correlation, name in sorted(zip(correlations, names, strict=True), reverse=True):
        print(f"{name:<{max(map(len, names))}}  {correlation:+.2f}")


def _import(args: argparse.Namespace) -> None:
    """Convert the files of LEARN's authors (github.com/prasoongoyal/rl-learn) to a data file and a task file.

    example:
      sb3-ext language import rl-learn --out data/learn
    """
    from sb3_ext.language.authors import import_clips, import_tasks

    _check_output(args.out, is_folder=True)
    (clips, left_out), tasks = import_clips(args.folder), import_tasks(args.folder)
    written = _write_rows(args.out / "clips.jsonl", clips, "no sentence has both actions and a room")
    print(f"{args.out / 'clips.jsonl'}: {written} rows; {left_out} left out (blank, no actions, or across two rooms)")
    if tasks:
        _write_rows(args.out / "tasks.jsonl", (task.model_dump() for task in tasks), "")
    print(f"{args.out / 'tasks.jsonl'}: {len(tasks)} tasks" if tasks else "No ckpt-*.npy files, so no task file")


def _demos(args: argparse.Namespace) -> None:
    """Record demonstrations by the BabyAI bot or by a trained agent.

    examples:
      sb3-ext language demos --env BabyAI-GoToLocal-v0 --episodes 2000 --out demos.jsonl
      sb3-ext language demos --agent logs/ppo/MyEnv-v0_1 --instruction "open the door" --out door.jsonl
    """
    from tqdm import tqdm

    from sb3_ext.experiment.demonstrators import demonstrator
    from sb3_ext.language.demos import play_episodes

    _check_output(args.out, is_folder=False)
    venv, act = demonstrator(args.env, args.env_kwargs, args.agent, args.trust, args.seed)
    try:
        episodes = tqdm(play_episodes(venv, act, args.episodes, args.instruction), total=args.episodes, delay=1)
        kept = (row for row in episodes if row and row["return"] >= args.min_return)
        written = _write_rows(args.out, kept, f"none of the {args.episodes} episodes succeeded")
    finally:
        venv.close()
    print(f"{args.out}: kept {written} of {args.episodes} episodes")


def _write_rows(path: Path, rows: Iterable[dict[str, Any]], why_empty: str) -> int:
    from sb3_ext.storage.atomic import atomic_write

    count = 0
    with atomic_write(path) as file:
        for row in rows:
            file.write(json.dumps(row, separators=(",", ":")).encode() + b"\n")
            count += 1
        if not count:
            raise InputError(f"{why_empty}, so {path} was not written")
    return count


def _check_output(path: Path, is_folder: bool) -> None:
    """Before the work, not after it."""
    existing = next(place for place in [path, *path.absolute().parents] if place.exists())
    if existing.is_dir() != (is_folder or existing != path):
        raise InputError(f"cannot write {path}: {existing} is a {'folder' if existing.is_dir() else 'file'}")
