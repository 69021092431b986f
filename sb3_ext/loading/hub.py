"""`hf://owner/name[@revision][/path]`: a model repository on the Hugging Face hub, fetched into its usual cache."""

import re
from pathlib import Path

from sb3_ext.errors import InputError, chain_of

PREFIX = "hf://"
_ADDRESS = re.compile(r"hf://(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w.-]+))?(/(?P<path>.*))?")
_WANTED = ["*.zip", "*.yml", "*normalize*.pkl", "*run.json"]
_UNWANTED = ["*train_eval_metrics.zip", "*checkpoints/*"]


def download(address: str) -> Path:
    match = _ADDRESS.fullmatch(address)
    if match is None or ".." in Path(match["path"] or "").parts:
        raise InputError(f"{address}: expected hf://owner/name, optionally with @revision and /path/in/repository")
    try:
        from huggingface_hub import errors, snapshot_download
    except ImportError as error:
        raise InputError(f"{address}: the hub needs an extra: pip install 'sb3-ext[hub]'") from error
    try:
        folder = snapshot_download(
            match["repository"], revision=match["revision"], allow_patterns=_WANTED, ignore_patterns=_UNWANTED
        )
    except Exception as error:  # the client lets through the errors of its transport, and of answers it cannot parse
        causes = list(chain_of(error))
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            reason = "the repository is gated: ask for access on its page, and log in with `hf auth login`"
        elif isinstance(error, errors.RevisionNotFoundError):
            reason = "the repository has no such revision"
        elif isinstance(error, errors.RepositoryNotFoundError):
            reason = "no such repository (for a private one, log in with `hf auth login`)"
        else:  # an error that only says the cache has no copy is explained by its cause
            cause = next((each for each in causes if not isinstance(each, errors.LocalEntryNotFoundError)), error)
            first_line = str(cause).strip().partition("\n")[0]
            reason = f"cannot be downloaded: {type(cause).__name__}: {first_line}".removesuffix(": ")
        raise InputError(f"{address}: {reason}") from error
    if not any(Path(folder).rglob("*.zip")):
        raise InputError(f"{address}: the repository holds no model (.zip)")
    return Path(folder, match["path"] or "")
