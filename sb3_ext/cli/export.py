"""Write an agent for use without this package: a zip for stock Stable-Baselines3, or ONNX.

examples:
  sb3-ext export logs/ppo/CartPole-v1_1 --best --out agent.zip
  sb3-ext export logs/dqn/CartPole-v1_1 --out agent.onnx
"""

import argparse
from pathlib import Path

from sb3_ext.cli._agent_flags import SOURCE_HELP, add_model_arguments, stored_agent
from sb3_ext.errors import InputError

_SUFFIXES = {"sb3": ".zip", "onnx": ".onnx"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=SOURCE_HELP)
    parser.add_argument(
        "-o", "--out", type=Path, metavar="FILE", help="(default: <model>-export.zip or .onnx, in the working folder)"
    )
    parser.add_argument("--format", choices=_SUFFIXES, help="(default: by the suffix of --out, else sb3)")
    parser.add_argument("--task", help="ONNX of one task of a multi-task agent, on that task's own observations")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    kind = _format(args)
    if args.task and kind != "onnx":
        raise InputError("--task is for ONNX: stock Stable-Baselines3 has no multi-task network")
    stored = stored_agent(args, to_play=False)
    out = args.out or Path(f"{stored.files.model.stem}-export{_SUFFIXES[kind]}")
    if out.resolve() == stored.files.model.resolve():
        raise InputError(f"{out} is the model itself; choose another --out")
    try:
        if kind == "onnx":
            from sb3_ext.export.onnx import export_onnx

            print(f"Wrote {out}: {export_onnx(stored.restore_to_play('cpu'), out, args.task)}")
        else:
            from sb3_ext.export.stock import export_stock

            print("\n".join(f"Wrote {path}" for path in export_stock(stored, out)))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
    _say_what_it_observes(stored.run.config.get("language"))
    return 0


def _say_what_it_observes(language: object) -> None:
    from sb3_ext.errors import notice

    if isinstance(language, dict) and "events" in language:
        notice("the exported model expects an env in InstructionReward, with the `language` of the run's config.yml")


def _format(args: argparse.Namespace) -> str:
    if args.out is None:
        return args.format or "sb3"
    by_suffix = next((kind for kind, suffix in _SUFFIXES.items() if args.out.suffix.lower() == suffix), None)
    if by_suffix is None or args.format not in (None, by_suffix):
        wanted = _SUFFIXES.get(args.format) or " or ".join(_SUFFIXES.values())
        raise InputError(f"--out {args.out}: the name must end in {wanted}")
    return by_suffix
