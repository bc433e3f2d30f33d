from pathlib import Path

import pytest

from harness import InputError
from harness.data.labels.class_lists import read_classes


@pytest.mark.parametrize(
    "text",
    [
        "dog\ncafé\nbig cat\n\n",
        "name\ndog\ncafé\nbig cat",
        '"dog",\n"café",\n"big cat"',
        "dog, café, big cat",
        "0 dog\n1 café\n2 big cat",
        "1. dog\n2. café\n3. big cat",
        "id,name\n2,big cat\n0,dog\n1,café",
        "My classes\nid,name\n0.0,dog\n1.0,café\n2.0,big cat",
        "café;1\ndog;0\nbig cat;2",
        '["dog", "café",\n "big cat"]',
        '{"1": "café", "0": "dog", "2": "big cat"}',
        '{"big cat": 2, "café": 1, "dog": 0}',
        "{1: 'café', 0: 'dog', 2: 'big cat'}",
        '{"size": 9, "id2label": {"2": "big cat", "1": "café", "0": "dog"}}',
    ],
)
def test_a_class_list_reads_the_same_however_it_was_saved(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("classes.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert read_classes(["classes.txt"]) == ("dog", "café", "big cat")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('{"0": 0, "1": 1, "10": 2, "2": 3}', "0|1|10|2"),
        ('{"0": 1, "1": 2, "2": 0}', "2|0|1"),
        ('{"0": "1", "1": "2", "2": "0"}', "1|2|0"),
        ("[3, 1, 2]", "3|1|2"),
        ("3\n1\n2", "3|1|2"),
        ('0,"tench, Tinca, fish"\n1,eel', "tench, Tinca, fish|eel"),
        ("0: tench, Tinca, fish\n1: eel", "tench, Tinca, fish|eel"),
        ("0,n01440764,tench\n1,n01443537,eel", "n01440764,tench|n01443537,eel"),
        ("1 euro\n2 euro", "1 euro|2 euro"),
        (
            "n01440764 tench, Tinca\nn01443537 goldfish",
            "n01440764, tench, Tinca|n01443537, goldfish",
        ),
        (
            '{"0": ["n01440764", "tench"], "1": ["n01443537", "eel"]}',
            "n01440764, tench|n01443537, eel",
        ),
    ],
)
def test_numbers_and_ids_in_a_class_list(text, names):
    Path("classes.txt").write_text(text)
    assert read_classes(["classes.txt"]) == tuple(names.split("|"))


@pytest.mark.parametrize("texts", [["a", "b/c"], ["a,b/c"], ["a, b/c"], ["a,", "b/c"]])
def test_classes_as_typed(texts):
    assert read_classes(texts) == ("a", "b/c")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "no file"),
        ("", "fewer than two"),
        ('["a", "b"', "not valid JSON"),
        ('["a", null]', "no list of names"),
        ('{"1": "a", "2": "b"}', "0, 1, 2"),
        ('{"a": 0, "b": 0}', "0, 1, 2"),
        ("0,a\n2,b", "0, 1, 2"),
        ("0,dog,checked\n1,cat,", "more than two columns in the line '0,dog,checked'"),
        ("dog;1;new\ncat;0;old", "more than two columns"),
        ("dog\tnew\t1\ncat\told\t0", "more than two columns"),
    ],
)
def test_a_bad_class_list_is_refused(text, cause):
    if text is not None:
        Path("a,b.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_classes(["a,b.txt"])
