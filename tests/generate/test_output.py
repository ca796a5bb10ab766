import pytest

from draftline.errors import InputError
from draftline.generate.output import open_answers


def fill(path, order, job="job"):
    with open_answers(path, job) as output:
        for number in order:
            if number not in output.offsets:
                output.add(number, {"text": f"é\u2028{number}"})
        unordered = path.read_bytes()
        output.finish()
    return unordered


def test_a_file_cut_at_any_byte_is_completed_to_the_same_bytes(tmp_path):
    path = tmp_path / "out.jsonl"
    unordered, whole = fill(path, [2, 0, 1]), path.read_bytes()
    assert whole.splitlines() == sorted(unordered.splitlines()) != unordered.splitlines()
    for size in range(len(unordered)):
        path.write_bytes(unordered[:size])
        fill(path, [1, 2, 0])
        assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"messages": []}\n', "line 1 is not one"),
        (b"notes without a line end", "line 1 is not one"),
        (b'{"draftline": {"format_version": 1, "job": "other", "record": 0}}\n{"draft', "other data"),
        (b'{"draftline": {"format_version": 1, "job": "other", "record": 0}}', "other data"),
        (b'{"draftline": {"format_version": 1, "job": "job", "record": "first"}}\n', "line 1 is not one"),
        (b'{"draftline": {"format_version": 2, "job": "job", "record": 0}}\n', "Upgrade draftline"),
    ],
)
def test_somebody_elses_file_is_left_alone(tmp_path, content, cause):
    path = tmp_path / "out.jsonl"
    path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        fill(path, [0])
    assert path.read_bytes() == content


def test_zeros_that_a_power_cut_left_are_discarded(tmp_path):
    path = tmp_path / "out.jsonl"
    whole = fill(path, [0, 1])
    for size in (whole.index(b"\n") + 1, whole.index(b"\n") + 5, len(whole) - 5):
        path.write_bytes(whole[:size] + bytes(100))
        assert fill(path, [0, 1]) == whole


def test_sorting_keeps_the_files_mode_and_its_neighbours(tmp_path):
    path, neighbour = tmp_path / "out.jsonl", tmp_path / "out.jsonl.partial"
    neighbour.write_text("mine")
    path.touch(mode=0o600)
    assert fill(path, [1, 0]) != path.read_bytes()
    assert sorted(tmp_path.iterdir()) == [path, neighbour]
    assert neighbour.read_text() == "mine"
    assert path.stat().st_mode & 0o777 == 0o600


def test_only_an_empty_file_that_the_job_made_is_removed(tmp_path):
    (tmp_path / "mine.jsonl").touch()
    fill(tmp_path / "mine.jsonl", [])
    fill(tmp_path / "new.jsonl", [])
    assert [path.name for path in tmp_path.iterdir()] == ["mine.jsonl"]
