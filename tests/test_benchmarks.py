"""What the benchmarks feed to the things that they time."""

import json
from argparse import Namespace

import pytest

from benchmarks import bill
from tests import tiny


class Asked(Exception):
    pass


def test_the_bill_asks_the_prompts_and_not_their_json(tmp_path, monkeypatch):
    def regenerate(config):
        raise Asked

    monkeypatch.setattr(bill, "regenerate", regenerate)
    prompts = tmp_path / "prompts.jsonl"
    tiny.write_jsonl(prompts, [{"prompt": "Why?", "source": "mine"}])
    with pytest.raises(Asked):
        bill.write_answers(Namespace(prompts=prompts, target="any", vllm=None), tmp_path / "out.jsonl", 1, None)
    asked = json.loads((tmp_path / "out.prompts.jsonl").read_text())
    assert asked == {"messages": [{"role": "user", "content": "Why?"}]}
