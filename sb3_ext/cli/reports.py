"""The command that reads finished runs: `report`."""

import argparse

from sb3_ext.cli.flags import Commands, add_command


def add_report(commands: Commands) -> None:
    parser = add_command(commands, "report", _report)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a run, a study, or any folder above them")
    parser.add_argument("-o", "--out", default="report", metavar="DIR", help="the folder to write (default: report)")
    parser.add_argument("--format", choices=["png", "svg"], default="png", help="of the figures (default: png)")


def _report(args: argparse.Namespace) -> None:
    """Compare runs, seed sets and studies: one HTML page, figures and Markdown tables.

    Every run under the paths is read, the RL Zoo's too, and runs that share a config are one group.

    examples:
      sb3-ext report logs
      sb3-ext report logs/dqn logs/studies/dqn-Acrobot-v1 --out paper/acrobot --format svg
    """
    from sb3_ext.reports import report

    written = report(args.paths, args.out, args.format)
    if written.table:
        print(written.table)
    print(f"Wrote {written.page}, with {written.markdown.name} and the figures beside it")
