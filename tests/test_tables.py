from sb3_ext.tables import text_table


def test_columns_are_aligned_and_cells_stay_text():
    rows = [[7, "[bold]:smile:[/]"], [1000, "x" * 300]]
    assert text_table(["seed", "[b]run"], rows, right=[0]).splitlines() == [
        "seed  [b]run",
        "   7  [bold]:smile:[/]",
        f"1000  {'x' * 300}",
    ]


def test_empty_titles_give_no_header():
    assert text_table(["", ""], [["up", "+1"], ["down", "-1"]]) == "up    +1\ndown  -1"
