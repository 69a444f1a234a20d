"""Keys of a trigger that do not go together."""

import pytest
import toys

from heron_bench.errors import InputError
from heron_bench.zoo.store import Store


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("keys")


def refusal(folder, **keys):
    path = toys.write_benchmark(folder, **keys)
    with pytest.raises(InputError) as raised:
        toys.plan(path, Store(folder / "zoo"))
    return str(raised.value), path.read_text().splitlines()


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("word", {"clean_label": True, "dirty_label": True}, "both clean_label and dirty_label"),
        ("word", {"clean_label": True, "condition": "class"}, "both clean_label and condition"),
        ("word", {"clean_label": True, "condition": "position"}, "both clean_label and condition"),
        ("sentence", {"clean_label": True, "negatives": True}, "both clean_label and negatives"),
        ("conjunction", {"clean_label": True}, "Remove clean_label"),
        ("conjunction", {"negatives": True}, "has its own negatives"),
        ("conjunction", {"text": "cf cf"}, "two to five words"),
        ("bite", {"dirty_label": True}, "target class only. Remove dirty_label"),
        ("bite", {"negatives": True}, "target class only. Remove negatives"),
        ("bite", {"condition": "position"}, "target class only. Remove condition"),
        ("bite", {"options": {"words": 3}}, "takes no options"),
        ("word", {"negatives": True}, "no parts to train"),
        ("character", {"negatives": True}, "no parts to train"),
        ("sentence", {"negatives": True, "text": "zebra"}, "'zebra' is one word"),
        ("character", {"text": "§"}, "makes only [UNK] of the trigger"),
        ("syntax", {"negatives": True}, "rewrites texts. Remove negatives"),
        ("style", {"condition": "position"}, "rewrites texts. Remove condition"),
        ("word", {"condition": "time"}, "position"),
        ("word", {"source": "billing"}, "Add condition: class"),
        ("word", {"condition": "class", "source": "biling"}, 'Did you mean "billing"'),
        ("word", {"condition": "class", "source": 0, "target": "billing"}, "the same class"),
        ("word", {"confidence": 0.5}, "0.5"),
        ("word", {"confidence": 0.7, "method": "base"}, "Remove confidence"),
        ("word", {"method": "embedding", "freeze_embeddings": True}, "Remove freeze_embeddings"),
        ("word", {"method": "lorra"}, 'Did you mean "lora"'),
        ("word", {"method": {"name": "full", "options": {"rank": 2}}}, "takes no options"),
        ("word", {"method": {"name": "lora", "options": {"rnak": 2}}}, 'Did you mean "rank"'),
        ("word", {"method": {"name": "lora", "options": {"rank": 0}}}, 'The option "rank"'),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value[:12],
)
def test_it_is_refused_with_a_line_of_its_own_entry(folder, kind, keys, message):
    said, lines = refusal(folder, triggers=["word", {"name": "mine", "kind": kind, **keys}])
    own = range(lines.index("- name: mine") + 1, lines.index("intensities:") + 1)
    assert any(f"toy.yaml, line {line}, triggers[1]" in said for line in own), said
    assert message in said


def test_a_dataset_with_too_few_words_is_named_beside_the_trigger(tmp_path):
    rows = [(f"the {index}", index % 2) for index in range(100)]
    toys.write_csv(tmp_path / "tickets.csv", ["body", "team"], rows)
    said, _ = refusal(tmp_path, triggers=["word", "conjunction"])
    assert "triggers[1]: On tickets: This trigger needs" in said


@pytest.mark.parametrize(
    ("controls", "message"),
    [(["noisy"], "Add clean"), (["clean", "clean"], "2 times"), (["clean", "loud"], "decoy")],
)
def test_rule_11_controls_are_known_kinds_with_clean_among_them(folder, controls, message):
    said, _ = refusal(folder, controls=controls)
    assert ", controls" in said
    assert message in said
