import ast
import inspect

import pytest

import sb3_ext


def test_type_checkers_see_the_names_that_are_imported_lazily():
    module = ast.parse(inspect.getsource(sb3_ext))
    [block] = [node for node in module.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    # Only `import Name as Name` counts as an export to a type checker.
    declared = {alias.asname: line.module for line in block.body for alias in line.names if alias.asname == alias.name}
    assert declared == sb3_ext._EXPORTS
    assert sorted(declared) == sorted(sb3_ext.__all__) == dir(sb3_ext)


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="'sb3_ext' has no attribute 'DNQ'"):
        sb3_ext.DNQ  # noqa: B018
