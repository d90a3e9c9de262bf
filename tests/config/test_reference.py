import pytest

from k3.config.reference import ROOTS, blocks, explain, reference
from k3.errors import UserError


def test_the_page_of_keys_is_what_the_types_say(checkout):
    page = (checkout / "docs/reference.md").read_text(encoding="utf-8")
    assert page == reference(), "run `k3 keys > docs/reference.md`"


@pytest.mark.parametrize("root", ROOTS.values())
def test_every_key_is_described(root):
    undescribed = [
        f"{block.paths[0]}.{name}"
        for block in blocks(root)
        for name, field in block.section.model_fields.items()
        if not field.description
    ]
    assert not undescribed


@pytest.mark.parametrize(
    ("key", "row"),
    [
        ("pretrain.phases.0.context", "| `context` | integer ≥ 8 | required |"),
        ("tasks.agent.envs.1", "| `file` | path or URL or null | `null` |"),
        ("compute.precision", '| `precision` | `fp32`, `bf16` | `"fp32"` |'),
        ("compute.threads", "| `threads` | integer > 0 or null | `null` |"),
    ],
)
def test_a_key_is_explained_with_its_type_and_default(key, row):
    assert row in explain(key)


@pytest.mark.parametrize(
    ("key", "cause"), [("sft.stepz", "did you mean `steps`"), ("seed.x", "no keys of its own")]
)
def test_an_unknown_key_is_refused(key, cause):
    with pytest.raises(UserError, match=cause):
        explain(key)
