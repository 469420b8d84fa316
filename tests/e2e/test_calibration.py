"""A training set as `--calibration`, through `sublet serve`."""

import json

import pytest
from tokenizers import Tokenizer

from testbed import finetunes, models


@pytest.fixture(scope="module")
def report(server, tiny_llama, tmp_path_factory):
    tenant, folder = server.tenant(), tmp_path_factory.mktemp("calibration")
    tuned = finetunes.perturbed(folder / "tuned", tiny_llama)
    fields = {"backbone": "tiny", "compression": "quality", "max_kl": 10}

    def report(text):
        (folder / "train").write_text(text)
        return tenant.deploy(tuned, "f", calibration=folder / "train", **fields)["report"]

    return report


def test_chats_calibrate_alike_in_each_format(report):
    clean, mixed = [], []
    for number in range(40):
        asked, answered = f"Question {number}", models.CORPUS[number % 4]
        user, assistant = (
            {"role": "user", "content": asked},
            {"role": "assistant", "content": answered},
        )
        formats = [
            {"messages": [user | {"tool_call_id": None}, assistant | {"tool_calls": None}]},
            {
                "conversations": [
                    {"from": "human", "value": asked},
                    {"from": "gpt", "value": answered},
                ]
            },
            {"prompt": [user], "completion": [assistant]},
            {"instruction": asked, "input": "", "output": answered},
        ]
        clean.append(json.dumps({"messages": [user, assistant]}))
        mixed.append({"messages": None, "prompt": None} | formats[number % 4])

    assert report(json.dumps(mixed, indent=2)) == report("\n".join(clean))


def test_text_gets_no_template_and_only_its_completion_is_judged(report, tiny_llama):
    encode = Tokenizer.from_file(str(tiny_llama / "tokenizer.json")).encode
    records = [{"prompt": f"{number}\n", "completion": "Hello world"} for number in range(32)]
    judged, text = len(encode("1\nHello world")) - len(encode("1\n")), models.CORPUS[0].strip()

    assert report("\n".join(map(json.dumps, records)))["held_out_tokens"] == 4 * judged
    assert report(text)["calibration_tokens"] == len(encode(text))
