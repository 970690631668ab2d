"""One value changes, and every other byte stays."""

from pathlib import Path

import pytest

from unbroken.setup import SetupError
from unbroken.setup.files import Settings

CASES = [
    ("a.json", "", "e.U", '{\n  "e": {\n    "U": "x"\n  }\n}\n'),
    ("a.json", '{"a":1}', "e.U", '{"a":1, "e": {"U": "x"}}'),
    ("a.json", '{\n\t"e": {}\n}', "e.U", '{\n\t"e": {\n\t\t"U": "x"\n\t}\n}'),
    ("a.json", '{\r\n    "a": 1 // why\r\n}', "U", '{\r\n    "a": 1, // why\r\n    "U": "x"\r\n}'),
    ("a.json", '{\n  "a": [1,],\n  // last\n}', "U", '{\n  "a": [1,],\n  "U": "x",\n  // last\n}'),
    (
        "a.json",
        '// {\n{"a": "//}\\"", /* "U": 1 */ "U" : "é"}',
        "U",
        '// {\n{"a": "//}\\"", /* "U": 1 */ "U" : "x"}',
    ),
    ("a.json", '\ufeff{"U": "a", "U": "b"}', "U", '\ufeff{"U": "a", "U": "x"}'),
    ("a.json", '{\n  "a": 1 /* one\n  two */\n}', "U", '{\n  "a": 1, "U": "x" /* one\n  two */\n}'),
    ("a.toml", "# about t\r\n[t]\r\nU = 1\r\n", "U", 'U = "x"\r\n# about t\r\n[t]\r\nU = 1\r\n'),
    ("a.toml", '[t."a b"]\n  U   = "a"  # why\n', "t.a b.U", '[t."a b"]\n  U   = "x"  # why\n'),
    ("a.toml", 't.a = { n = 1, U = "a" }', "t.a.U", 't.a = { n = 1, U = "x" }'),
    ("a.toml", '[t.a]\nU = "a"\n[s]\n[t.b]\nU = "b"\n', "t.b.U", '[t.a]\nU = "a"\n[s]\n[t.b]\nU = "x"\n'),
    (".env", "# U=old\r\nK=1\r\n", "U", "# U=old\r\nK=1\r\nU=x\r\n"),
    (".env", "export U = 'a' # why\n", "U", "export U = 'x' # why\n"),
    (".env", 'U=a # why\nK="one\nU=two"\n', "U", 'U=x # why\nK="one\nU=two"\n'),
    (".env", "# c\rU=a\rK=1\r", "U", "# c\rU=x\rK=1\r"),
    ("a.yaml", "routes: # mine\n    a: b\n", "routes.U", "routes: # mine\n    U: x\n    a: b\n"),
]


@pytest.mark.parametrize(("name", "before", "path", "after"), CASES)
def test_a_value_is_set_and_taken_back(name, before, path, after):
    settings, key = Settings(Path(name), before.encode()), tuple(path.split("."))
    old, had_its_section = settings.get(key), len(key) == 1 or settings.get(key[:-1])
    settings.set(key, "x")
    assert settings.content.decode() == after
    settings.set(key, old)
    assert settings.get(key) == old
    if had_its_section:
        assert settings.content.decode() == before


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", b'{\n"key": "SECRET" "a": 1}', r"not valid JSON \(line 2, column 17\)"),
        ("a.json", b'["SECRET"]', "not an object"),
        ("a.json", b'{"e": "SECRET"}', "'e' is not an object"),
        ("a.json", "{}".encode("utf-16"), "not UTF-8"),
        (".env", "A=1".encode("utf-16-le"), "not UTF-8"),
        ("a.toml", b"[SECRET]\n[SECRET]\n", r"not valid TOML \(line 2"),
        ("a.yaml", b"e: {a: SECRET}\n", "cannot be changed in this layout"),
    ],
)
def test_trouble_is_named_and_not_quoted(name, content, words):
    with pytest.raises(SetupError, match=words) as caught:
        Settings(Path(name), content).set(("e", "U"), "x")
    assert "SECRET" not in str(caught.value)
