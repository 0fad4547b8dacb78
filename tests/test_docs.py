"""The manual's examples run, its links resolve, and its generated pages are current."""

import re
from pathlib import Path

import pytest
from detectron2.utils.events import EventStorage
from generate_reference import generate_pages

from tests.helpers.configs import batch

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "datasets/README.md"])


def find_examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8"))


def find_anchors(page):
    """Return the fragment that GitHub derives from each heading."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", list(filter(find_examples, PAGES)), ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A page's examples run in order, in one namespace and one empty directory."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for index, example in enumerate(find_examples(page), start=1):
        exec(compile(example, f"{page.name}, example {index}", "exec"), namespace)


@pytest.mark.parametrize("marker", ["model = build_model(cfg)", "model = instantiate(rcnn)"])
def test_detectron2_example_builds_trainable_model_with_gaussian_nms(marker):
    example = next(text for text in find_examples(ROOT / "docs/detectron2.md") if marker in text)
    exec(example, namespace := {})
    model = namespace["model"]
    assert model.roi_heads.box_predictor.gaussian_nms and model.proposal_generator.gaussian_nms
    model.backbone.bottom_up.stem.conv1.weight.data *= 0.01  # keeps random features finite
    with EventStorage():
        assert model(batch(1))["loss_box_reg"] > 0


def test_links_and_anchors_resolve():
    broken_links, link_count = [], 0
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            link_count += 1
            if not target.exists() or (anchor and anchor not in find_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert link_count > 0
    assert broken_links == []


def test_papers_page_names_existing_tests():
    names = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/papers.md").read_text("utf-8")))
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    assert names
    assert [name for name in names if f"def {name}(" not in sources] == []


def test_architecture_page_lists_every_package():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    packages = [path.parent.name for path in ROOT.glob("plate_det2/*/__init__.py")]
    assert [name for name in packages if f"| `{name}/` |" not in text] == []


def test_generated_reference_is_current():
    for path, expected in generate_pages().items():
        assert path.read_text("utf-8") == expected, "Run: python tools/generate_reference.py"
