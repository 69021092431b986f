"""A config's values as JSON holds them."""

import json
from typing import Any

from sb3_ext.config.documents import dump_yaml, parse_document


def plain(value: Any) -> Any:
    """Tuples become lists, classes their import paths, and other live objects a marker."""
    return json.loads(json.dumps(parse_document(dump_yaml([value]), "value").data))[0]
