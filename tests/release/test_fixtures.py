"""The fixtures are small, and say nothing about the machine that made them."""

import base64
import io
import re
import zipfile

from tests.release.scenarios import FIXTURES

FILES = [path for path in FIXTURES.rglob("*") if path.is_file()]
OF_A_MACHINE = re.compile(rb"/(home|Users|root|tmp|work|opt|usr|var|mnt)/|site-packages|\.venv|_make_function|Linux-\d")


def layers(name, contents):
    """The bytes of a file, and of all that it holds zipped or as SB3's base64 pickles."""
    if contents.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(contents)) as archive:
            for member in archive.namelist():
                yield name, member.encode()
                yield from layers(f"{name}/{member}", archive.read(member))
    else:
        yield name, contents
        for pickled in re.findall(rb'":serialized:": "([^"]*)"', contents):
            yield f"{name} (a pickle)", base64.b64decode(pickled)


def test_they_hold_no_path_of_a_machine_and_no_pickled_code():
    unpacked = [layer for path in FILES for layer in layers(str(path.relative_to(FIXTURES)), path.read_bytes())]
    assert any(name.endswith("(a pickle)") and b"sb3_ext.policies.dqn" in contents for name, contents in unpacked)
    assert [(name, found[0]) for name, contents in unpacked if (found := OF_A_MACHINE.search(contents))] == []


def test_they_are_small():
    assert sum(path.stat().st_size for path in FILES) < 1_500_000
