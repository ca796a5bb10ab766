import csv
import gzip
import io
import json
import math
import subprocess
import sys

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline.data.read import json_arrays, records
from draftline.data.read.faults import MAX_CHARACTERS, NOT_UTF8, TOO_LARGE, Unusable, load_json
from draftline.data.read.layouts import Columns, recognise
from draftline.data.read.records import read_records
from draftline.errors import InputError

PAIRS = [("Où, s'il vous plaît; vite?", 'Say "here".'), ("Two\nlines", "東京"), ("[1] {2}", "back\\slash")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=PAIRS, header=("prompt", "response"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def outcomes(path, content=None, **columns):
    """Each record's line, and its texts or the reason why it is dropped."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    found = []
    for line, value in read_records(path, Columns(**columns)):
        try:
            found.append((line, tuple(one["content"] for one in recognise(value, Columns(**columns))[0].messages)))
        except Unusable as fault:
            found.append((line, fault.reason))
    return found


def texts(*arguments, **columns):
    return [outcome for _, outcome in outcomes(*arguments, **columns)]


FILES = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "lines": JSONL,
    "blank.jsonl": "\n" + JSONL.replace("}\n", "}\n  \n"),
    "fenced.jsonl": f"```json\n// exported\n{JSONL}```\n",
    "commas.jsonl": JSONL.replace("}\n", "},\n"),
    "joined.jsonl": JSONL.replace("}\n{", "}\n\ufeff{"),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "rows.json": "[\n" + JSONL.replace("}\n", "},\n") + "]",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS, "note": "x"}, indent=1),
    "wrapped-flat.json": json.dumps({"data": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.csv": table(),
    "upper.CSV": table(header=("PROMPT ", " Response"), quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "excel.txt": table(delimiter="\t"),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Prompt\nExported today,\n\n" + table(),
    "blank.csv": table([PAIRS[0], (), ("", ""), *PAIRS[1:], ("", "")]),
    "twice.csv": table(PAIRS[:1]) + table(PAIRS[1:]),
    "trailing.csv": table([(*pair, "") for pair in PAIRS], header=("prompt", "response", "")),
}
SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, name):
    found = {way: texts(tmp_path / name, save(FILES[name])) for way, save in SAVED_AS.items()}
    assert found == dict.fromkeys(SAVED_AS, PAIRS)


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_columnar_files_do_not_leak_other_rows_keys(tmp_path, write):
    rows = [row | {"tools": [{"name": "f", "parameters": {key: 1}}]} for row, key in zip(ROWS, "abc", strict=True)]
    write(pyarrow.Table.from_pylist(rows), tmp_path / "data")
    assert [record.value for record in read_records(tmp_path / "data", Columns())] == rows


def test_text_is_one_prompt_on_each_line(tmp_path):
    content = '[1] Why?\n\n"Quoted", too \n# 3\n'
    assert texts(tmp_path / "a.txt", "Human, tell me\nWhy?\n") == [("Human, tell me",), ("Why?",)]
    assert outcomes(tmp_path / "a.txt", content) == [(1, ("[1] Why?",)), (3, ('"Quoted", too',)), (4, ("# 3",))]


def test_one_column_needs_no_quotes_and_neither_does_tsv(tmp_path):
    assert texts(tmp_path / "a.csv", 'prompt\nWell, why?\n"A, B"\n') == [("Well, why?",), ("A, B",)]
    assert texts(tmp_path / "a.tsv", 'prompt\tanswer\n"Hi" means?\tHello\n') == [('"Hi" means?', "Hello")]


def test_flags_name_a_tables_columns(tmp_path):
    content = table(header=("Frage", "Antwort"), delimiter=";")
    assert texts(tmp_path / "a.csv", content, prompt="Frage", answer="Antwort") == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"prompt": "a\n\n{"prompt": "b"}\n', [(1, "broken JSON"), (3, ("b",))]),
        ("a.json", '[\n{"prompt": oops},\n{"prompt":\n"b"},\n"c"]', [(2, "broken JSON"), (3, ("b",)), (5, ("c",))]),
        ("a.json", '[{\n"prompt": "a\n},\n{"prompt": "b"}]', [(1, "broken JSON"), (4, ("b",))]),
        ("a.json", '[NaN, // "x, {\n{"prompt": "b"}]', [(1, "not a JSON object"), (2, ("b",))]),
        ("a.json", b'[\n{"prompt": "\xff"},\n{"prompt": "b"}]', [(2, NOT_UTF8), (3, ("b",))]),
        ("a.jsonl", '{\0prompt": "a"}\n{"prompt": "b"}\n', [(1, "broken JSON"), (2, ("b",))]),
        (
            "a.csv",
            'prompt,answer\n"a\nb",c\nd,e,f\n"g"h,i\nj\nk,l\n',
            [
                (2, ("a\nb", "c")),
                (4, "row does not match the header"),
                (5, "broken quoting in a table"),
                (6, "row does not match the header"),
                (7, ("k", "l")),
            ],
        ),
        (
            "a.csv",
            table([["Почему листья зелёные"], ["tea"]], ["prompt"]).encode("cp1251"),
            [(2, NOT_UTF8), (3, ("tea",))],
        ),
        ("a.jsonl", '"café"\n"tea"\n'.encode("cp1252"), [(1, "not UTF-8 (save the file as UTF-8)"), (2, ("tea",))]),
    ],
)
def test_a_bad_record_has_its_line_and_costs_only_itself(tmp_path, name, content, expected):
    assert outcomes(tmp_path / name, content) == expected


@pytest.mark.parametrize("text", ["café", "Où?", "5 €", "„Größe“ ist groß“, süß", "Hyvää päivää, älä", "¿Qué año?"])
def test_excels_windows_1252_is_read_with_a_warning(tmp_path, caplog, text):
    assert texts(tmp_path / "a.csv", table([(text, "ok")]).encode("cp1252")) == [(text, "ok")]
    texts(tmp_path / "a.csv")
    assert caplog.text.count("read as Windows-1252") == 1


@pytest.mark.parametrize("save", [bytes, gzip.compress])
def test_windows_1252_is_read_when_its_first_accent_comes_late(tmp_path, save):
    pairs = [("Why " * 100 + "not?", "So.")] * 3000 + [("Un café?", "Déjà.")]
    assert texts(tmp_path / "a.csv", save(table(pairs).encode("cp1252"))) == pairs


@pytest.mark.parametrize("num_plain_rows", [0, 3000])
def test_one_damaged_byte_does_not_garble_the_rest_of_a_utf8_table(tmp_path, caplog, num_plain_rows):
    pairs = [("Why " * 100 + "not?", "So.")] * num_plain_rows + [("Un café?", "Oui.")]
    content = table([("Bad #", "byte"), *pairs]).encode().replace(b"#", b"\xe9")
    assert texts(tmp_path / "a.csv", content) == [NOT_UTF8, *pairs]
    assert not caplog.text


def test_values_in_an_array_are_those_of_the_json_module(tmp_path):
    rows = [{"a": 0.1, "b": 10**30, "c": math.nan, "d": -math.inf, "e": "\ud800", "f": 1.0}, {"a": [[], {}]}]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    found = [load_json(value) for _, value in read_records(tmp_path / "a.json", Columns())]
    assert repr(found) == repr(rows)


@pytest.mark.parametrize("size", [1, 5, 1 << 16])
def test_an_arrays_records_have_their_lines_however_it_is_cut_into_reads(tmp_path, monkeypatch, size):
    monkeypatch.setattr(json_arrays, "_READ_CHARACTERS", size)
    (tmp_path / "a.json").write_text('// a\n{"data":\n[{"a":\n"}"},\n\n12345, // b\n  "c"\n,[\n]], "n": 4}')
    found = list(read_records(tmp_path / "a.json", Columns()))
    assert found == [(3, '{"a":\n"}"}'), (6, "12345"), (7, '"c"'), (8, "[\n]")]


def test_a_huge_record_in_an_array_is_dropped_and_an_endless_one_is_refused(tmp_path, monkeypatch):
    content = json.dumps([{"prompt": "a" * MAX_CHARACTERS}, {"prompt": "b"}])
    assert texts(tmp_path / "a.json", content) == [TOO_LARGE, ("b",)]
    monkeypatch.setattr(json_arrays, "_MAX_UNFINISHED_CHARACTERS", MAX_CHARACTERS // 4)
    with pytest.raises(InputError, match="no telling where"):
        texts(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("prompt,topic\nWhy?,sky\nquestion,answer\nHow?,sea\n", "prompt"),
        ("prompt,topic\n\nWhy?,sky\n\nquestion,answer\n\nHow?,sea\n", "prompt"),
        ("prompt,topic\nWhy?,sky\nprompt,answer\nHow?,sea\n", "prompt"),
        ("prompt\nWhy?\nquestion,answer\nHow?\n", "prompt"),
        ("Frage;Thema\nWhy?;sky\nquestion;answer\nHow?;sea\n", "Frage"),
    ],
)
def test_a_row_that_looks_like_a_header_does_not_swallow_those_above(tmp_path, content, column):
    with pytest.raises(InputError, match=r"header is in doubt.*--prompt-column"):
        texts(tmp_path / "a.csv", content)
    found = texts(tmp_path / "a.csv", prompt=column)
    assert (len(found), found[0], found[2]) == (3, ("Why?",), ("How?",))


@pytest.mark.parametrize("title", ["Prompt\n", "Prompt,\n,\n", "Made,today\n", "By,me\nMade,today\n\n", "A\nB\n"])
def test_a_title_above_the_header_is_passed_over(tmp_path, title):
    assert texts(tmp_path / "a.csv", title + table()) == PAIRS


def test_reading_jsonl_and_tables_imports_neither_torch_nor_ijson(tmp_path):
    (tmp_path / "a.jsonl").write_text(JSONL)
    (tmp_path / "b.csv").write_text(table())
    script = (
        "import sys; from draftline.data.read import ledger, prompts; "
        "print(len(prompts.read_prompts(sys.argv[1])), {'torch', 'ijson'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "6 set()\n"


def test_a_huge_line_is_dropped_and_an_endless_one_is_refused(tmp_path, monkeypatch):
    content = '{"prompt": "' + "a" * 3 * MAX_CHARACTERS + '"}\n{"prompt": "b"}\n'
    assert outcomes(tmp_path / "a.jsonl", content) == [(1, TOO_LARGE), (2, ("b",))]
    monkeypatch.setattr(records, "_LONGEST_SKIP", MAX_CHARACTERS)
    with pytest.raises(InputError, match="no end in sight"):
        outcomes(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.csv", "prompt,response\n", "is empty"),
        ("a.json", json.dumps(ROWS, indent=1)[:-9], "line 10: broken JSON .the file is cut short"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "more follows the list"),
        ("a.json", '["a",\n"b c,\n"d",\n"e]', "line 2: broken JSON"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": ["b"}]', "line 2: broken JSON"),
        ("a.json", '["a",\n"b"] "c"', "line 2: more follows the list"),
        ("a.json", "[" * 100_000, "no telling where"),
        ("a.csv", "Why?,Because.\nHow?,So.\n", "no header.*--prompt-column"),
        ("a.csv", "Why?,question\nHow?,question\n", "no header"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns are named `prompt`"),
        ("a.csv", 'prompt,answer\n"a,b\nc,d\ne,f\n', "line 2: a quote opens"),
        ("a.md", "# Notes\n", "ends in .txt"),
        ("a.xlsx", b"PK\x03\x04....", "Excel"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl", bytes(range(256)), "not text"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "damaged UTF-16"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "damaged gzip"),
        ("a.parquet", b"PAR1 and no more", "damaged Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        outcomes(tmp_path / name, content)


TEXTS = st.text(st.sampled_from('ab é,;\t|"\\\n[]{}\u2028\x85`/'), max_size=8).map(lambda text: f"<{text}>")
WRITERS = {
    "a.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "a.json": json.dumps,
    "b.json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    "a.csv": lambda rows: table([row.values() for row in rows]),
    "b.csv": lambda rows: table([row.values() for row in rows], delimiter=";"),
    "a.tsv": lambda rows: table([row.values() for row in rows], delimiter="\t"),
}


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=30), st.sampled_from(list(SAVED_AS)))
def test_whatever_is_written_is_read_back(tmp_path_factory, pairs, way):
    rows = [{"prompt": prompt, "response": response} for prompt, response in pairs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_arrays, "_READ_CHARACTERS", 7)  # so that arrays are read in many pieces
        for name, write in WRITERS.items():
            assert texts(tmp_path_factory.getbasetemp() / name, SAVED_AS[way](write(rows))) == pairs


@given(st.sampled_from(list(FILES)), st.integers(0, 400), st.integers(0, 3), st.binary(max_size=3))
def test_damage_costs_the_records_near_it_or_is_refused(tmp_path_factory, name, at, length, noise):
    content = FILES[name].encode()
    at %= len(content)
    try:
        found = texts(tmp_path_factory.getbasetemp() / name, content[:at] + noise + content[at + length :])
    except InputError as error:
        assert name in str(error)
    else:
        # A lost line end joins two records. The ledger refuses a file in which none can be read.
        assert len(found) >= len(PAIRS) - 1 or all(isinstance(outcome, str) for outcome in found)
