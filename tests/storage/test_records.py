import pytest

from sb3_ext.errors import InputError
from sb3_ext.storage.records import read_records


def texts(tmp_path, content):
    (path := tmp_path / "rows.csv").write_text(content)
    return [row["text"] for _, row in read_records(path, ["text"])]


@pytest.mark.parametrize(
    "rest",
    [
        '5,"climb down\n4,go left\n',
        '5,"climb down',
        '"5,climb down\n4,go left\n',
        '5,"climb down\n4,"go left"\n3,go right\n',
        '5,"climb down\n4,"go left\n3,go right\n',
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_an_unclosed_quote_is_named_by_its_line(tmp_path, rest, delimiter):
    with pytest.raises(InputError, match=r"rows\.csv:3: a quote .* is not closed"):
        texts(tmp_path, f"actions,text\n1,jump\n{rest}".replace(",", delimiter))


def test_quotes_that_swallow_nothing_are_read(tmp_path):
    content = '"actions";"text"\n1;"go\n""far"" left" \n2;a 5" step\n3;"jump" now'
    assert texts(tmp_path, content) == ['go\n"far" left', 'a 5" step', "jump now"]
