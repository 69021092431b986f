"""How often model-written instructions are read rightly, refused though readable, or read wrongly in silence.

Scores each `instructions/*.jsonl`. A line has a world, a text, and its stages and avoid, or else `"refuse": true`.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from sb3_ext.errors import InputError
from sb3_ext.language.events import event_set
from sb3_ext.language.reader.reading import read_plan
from sb3_ext.language.text import DEFAULT_SENTENCE_MODEL, embed_sentences

FOLDER = Path(__file__).parent
OUTCOMES = ("right", "refused_though_readable", "silently_wrong")


def outcome(row: dict[str, Any], descriptions: list[str]) -> tuple[str, str]:
    """One of `OUTCOMES`, and the plan or the refusal."""
    try:
        plan = read_plan(row["text"], descriptions)
    except InputError as error:
        return "right" if row.get("refuse") else "refused_though_readable", str(error)
    is_right = (
        not row.get("refuse")
        and list(map(Counter, plan.stages)) == list(map(Counter, row["stages"]))
        and set(plan.avoid) == set(row["avoid"])
    )
    return "right" if is_right else "silently_wrong", str(plan)


def score(path: Path, worlds: dict[str, list[str]]) -> dict[str, Any]:
    """The count of each outcome in one file, and the sentences that were missed."""
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]
    counts = dict.fromkeys(OUTCOMES, 0)
    misses = []
    for row in rows:
        kind, answer = outcome(row, worlds.get(row["world"]) or list(event_set(row["world"]).descriptions))
        counts[kind] += 1
        if kind != "right":
            misses.append({"world": row["world"], "text": row["text"], "outcome": kind, "answer": answer})
    return {"sentences": len(rows), "worlds": len({row["world"] for row in rows}), **counts, "misses": misses}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    embed_sentences(DEFAULT_SENTENCE_MODEL, ["hello"])  # a missing model would otherwise count as refusals
    worlds = json.loads((FOLDER / "instructions" / "worlds.json").read_text(encoding="utf-8"))
    results = {path.stem: score(path, worlds) for path in sorted((FOLDER / "instructions").glob("*.jsonl"))}
    (FOLDER / "results" / "instruction_reading.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    for name, result in results.items():
        shares = ", ".join(f"{result[kind] / result['sentences']:.1%} {kind.replace('_', ' ')}" for kind in OUTCOMES)
        print(f"{name}: {result['sentences']} sentences; {shares}")


if __name__ == "__main__":
    main()
