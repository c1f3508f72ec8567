import tomllib
from pathlib import Path

TESTS = Path(__file__).parent


def test_the_list_of_slow_tests_names_only_tests_that_exist():
    """A test that was renamed would join the quick ones unnoticed."""
    listed = tomllib.loads((TESTS / "slow.toml").read_text())
    named = [(file, test) for file, tests in listed.items() for test in tests]
    assert [(file, test) for file, test in named if f"def {test}(" not in (TESTS / file).read_text()] == []
