import doctest
import re
import runpy
import types

import pytest

import safetrain
from benchmarks import docs
from benchmarks import results as store
from tests.optional_nnx import HAS_NNX, needs_nnx, nnx, our_nnx
from tests.probes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.full
@by_page
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, namespace = page.read_text(), {"__name__": "example"}
    for target in re.findall(r"\]\((?!http)([^)]+)\)", text):
        file, _, anchor = target.partition("#")
        linked = page.parent / file if file else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
    if not HAS_NNX and re.search(r"import.* nnx", text):
        pytest.skip("its examples use NNX")
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(code, page.name, "exec"), namespace)


@by_page
def test_tables_come_from_the_committed_results(page):
    assert docs.filled(page.read_text()) == page.read_text(), "run `python -m benchmarks.docs`"


def test_a_gpus_results_come_first_and_their_absence_is_stated(tmp_path, monkeypatch):
    page = "<!-- results: summaries --><!-- end --><!-- results: tables --><!-- end -->"
    results = store.load(ROOT / "docs" / "results" / "cpu")
    results["runs"] = [run for run in results["runs"] if run["case"] == "radam_digits"]
    monkeypatch.setattr(docs, "ROOT", tmp_path)
    for folder, platform in ("a", "cpu"), ("b", "gpu"):
        assert "have not been measured" in docs.filled(page)
        results["environment"]["platform"] = platform
        (tmp_path / "docs" / "results" / folder).mkdir(parents=True)
        store.save(results, tmp_path / "docs" / "results" / folder)
    text = docs.filled(page)
    assert "have not been measured" not in text and "## glow\n\nNot measured." in text
    assert text.index("Device: GPU") < text.index("Device: CPU")
    assert text.index("results/b/radam_digits.png") < text.index("results/a/radam_digits.png")


OUR_NAMES = {
    safetrain: safetrain.__all__,
    safetrain.lax: safetrain.lax.__all__,
}
if HAS_NNX:
    OUR_NAMES[our_nnx] = ["jit", *(name for name in our_nnx.__all__ if not hasattr(nnx, name))]


def test_every_public_name_is_documented():
    api = (ROOT / "docs" / "api.md").read_text()
    for module, names in OUR_NAMES.items():
        for name in names:
            assert re.search(rf"`[\w.]*\b{name}\b", api), name
            assert getattr(module, name).__doc__, name


PUBLIC = {
    f"{module.__name__}.{name}": value
    for module, names in OUR_NAMES.items()
    for name in names
    if not isinstance(value := getattr(module, name), types.ModuleType)
}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_docstring_has_an_example_that_runs(name):
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


@pytest.mark.full
@pytest.mark.parametrize("name", ["linen_cnn", pytest.param("nnx_model", marks=needs_nnx)])
def test_the_classifiers_learn(name):
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["accuracy"] > 0.85


@pytest.mark.full
def test_the_em_loop_climbs(capsys):
    runpy.run_path(str(ROOT / "examples" / "em_loop.py"))
    values = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert values[-1] > values[1] > values[0]
