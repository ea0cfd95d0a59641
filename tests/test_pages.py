"Explanations and reports: true to the model, and harmless in a browser."

import html
import re
import warnings
from functools import partial

import numpy as np
import pytest
from browser import inspected
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from eara_nb import InputError, PromptModel, SimilarityModel, add_paraphrases, load_dataset, load_model, tag
from eara_nb.models._estimators import result_of
from eara_nb.study._baselines import check_up
from eara_nb.tools._cli import main
from eara_nb.tools._report import report_page

HOSTILE = "</title></svg></style><script>document.title='ran'</script><img src=x onerror=\"alert(1)\">{{7*7}}&amp;"
SCORED = load_dataset("sample").head(12)
CLASSED = SCORED.assign(label=[HOSTILE, "plain"] * 6)
WORDS = {HOSTILE: "Yes", "plain": "No"}
PAIR = "Pt is afebrile on aspirin, left knee better.", "No fever; on aspirin, right knee better."
QUICK = {"epochs": 0, "max_length": 400}
KINDS = ["default", "untrained", "cross", "classes", "scores"]


@pytest.fixture(scope="module")
def models(toys):
    similarity = partial(SimilarityModel, retrieval=False, paraphrases=True, verbose=False)
    prompt = partial(PromptModel, recipe="tuned", settings=QUICK, verbose=False)
    untrained = similarity(backbone=toys["distilbert"], settings=QUICK)
    with pytest.warns(UserWarning, match="untrained"):
        untrained.predict([PAIR])
    return {
        "default": similarity(backbone=toys["roberta"], settings=QUICK).fit(SCORED),
        "untrained": untrained,
        "cross": similarity(backbone=toys["mpnet"], recipe="paper", settings=QUICK).fit(SCORED),
        "classes": prompt(backbone=toys["roberta"], label_words=WORDS, companion=toys["bert"]).fit(CLASSED),
        "scores": prompt(backbone=toys["bert"], template="{mask}: {sentence2} <i> {sentence1}").fit(SCORED),
    }


@pytest.mark.parametrize("kind", KINDS)
def test_explanation_agrees_with_the_model(models, kind):
    model = models[kind]
    found = model.explain(*PAIR)
    assert found.prediction == model.predict([PAIR])[0] and not found.truncated
    assert found.interval == (None if kind == "classes" else tuple(model.predict_interval([PAIR])[0]))
    assert found.entities == [tag(text) for text in PAIR]
    assert f"afebrile ({found.paraphrases[0][0].paraphrase})" in add_paraphrases(PAIR[0])
    assert {"aspirin", "knee"} <= {link.word1 for link in found.links} & {link.word2 for link in found.links}
    assert [link.strength for link in found.links] == sorted((link.strength for link in found.links), reverse=True)
    attends = kind not in ("default", "untrained")
    assert found.clashes == ([] if attends else ["side"])
    assert ("no proof" in found.to_html()) == ("no proof" in repr(found)) == attends
    assert ("uncalibrated" in found.to_html()) == (kind == "untrained")
    if isinstance(model, PromptModel):
        assert list(found.probabilities.values()) == model.predict_proba([PAIR])[0].tolist()
        assert list(found.probabilities) == (sorted(WORDS) if kind == "classes" else ["low", "high"])


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_taggers_own_types_are_shown_as_text(toy, recipe):
    def tagger(text):
        return [(0, 2, HOSTILE), (3, 5, "alert")]  # the second is also a class of our style sheet

    model = SimilarityModel(backbone=toy, recipe=recipe, tagger=tagger, retrieval=False, settings=QUICK, verbose=False)
    found = model.fit(SCORED).explain(*PAIR)
    assert found.entities == [tagger(text) for text in PAIR] and f"[Pt: {HOSTILE}]" in repr(found)
    marks = re.findall(r'<mark class="(.*?)">.*?<small>&nbsp;(.*?)</small>', page := found.to_html())
    assert [html.unescape(name) for _, name in marks] == [HOSTILE, "alert"] * 2 and "<script" not in page
    assert all(f".{style} {{ --hue" in page for style, _ in marks)


def test_public_surface(models):
    names = {name for name in dir(models["default"].explain(*PAIR)) if not name.startswith("_")}
    values = {"prediction", "interval", "probabilities", "entities", "paraphrases", "links", "clashes", "truncated"}
    assert names == values | {"to_html", "save"}


def test_score_without_clashes_is_the_networks_own(models, monkeypatch):
    model, pair = models["untrained"], ("Give 5 mg of it.", "Give 9 mg of it.")
    found = model.explain(*pair)
    monkeypatch.setattr(result_of(model).networks[0], "clashes", False)
    (free,) = model.predict([pair])
    assert f"would be <b>{free:.2f}</b>" in found.to_html() and free > found.prediction + 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_what_was_cut_is_struck_out_and_unpaired(models, kind):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = models[kind].explain("aspirin " + "," * 4200 + " zebra", "No fever.")
    assert found.truncated and re.search(r"<del>,+ zebra</del>", found.to_html()) and "zebra~~" in repr(found)
    assert {link.word1 for link in found.links} == {"aspirin"}


sentences = st.lists(
    st.sampled_from(["afebrile", "aspirin 5 mg", "<b>", "</s>", "<mask>", "é😀", "?!", "\u200d", "\x1b[2J", "\n a"]),
    min_size=1,
    max_size=5,
).map(" ".join)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(kind=st.sampled_from(KINDS), first=sentences, second=sentences)
def test_any_sentence_comes_back_whole(models, kind, first, second):
    found = models[kind].explain(first, second)
    shown = re.findall(r'<div class="sentence">.*?<bdi>(.*?)</bdi>', found.to_html(), re.S)
    bare = [html.unescape(re.sub(r" <ins>.*?</ins>|<small>.*?</small>|<.*?>", "", each)) for each in shown]
    assert [each.strip() for each in bare] == [text.replace("\x1b", "�").strip() for text in (first, second)]
    assert "\x1b" not in repr(found) and np.isfinite([link.strength for link in found.links]).all()


def test_a_loaded_model_explains_alike(models, tmp_path):
    models["cross"].save(tmp_path)
    assert load_model(tmp_path).explain(*PAIR).to_html() == models["cross"].explain(*PAIR).to_html()
    assert load_model(tmp_path, fast=True).explain(*PAIR).links


def test_an_empty_sentence_is_refused(models):
    with pytest.raises(InputError):
        models["default"].explain("No fever.", " ")


def report_of(model, pairs, **more):
    return report_page(model, pairs, model.evaluate(pairs) | more)


def test_report_survives_what_has_no_correlation(models):
    assert "undefined" in report_of(models["default"], SCORED.head(1))
    assert "labels are constant" in report_of(models["default"], SCORED.head(3).assign(label=2))


def test_report_names_rows_of_a_shuffled_table(models):
    pairs = SCORED.iloc[[7, 2, 9]].assign(label=[2, 500, 2])
    first = re.search(r'<div class="error">.*?</div></div>', report_of(models["default"], pairs), re.S)[0]
    assert all(text in html.unescape(first) for text in (*SCORED.iloc[2][["sentence1", "sentence2", "id"]], "row 3"))


def test_report_says_what_tempers_it(models):
    pairs = SCORED.head(4).assign(sentence1=["," * 4200, *SCORED["sentence1"][1:4]])
    with pytest.warns(UserWarning):
        report = models["default"].evaluate(pairs, training=SCORED.head(2))
    page = report_page(models["default"], pairs, report)
    assert "2 of these pairs repeat" in page and "1 more were too long" in page and "quotes the data" in page
    assert "absolute error" in page and "absolute error" not in report_of(models["untrained"], SCORED.head(3))


def test_commands_write_pages_and_overwrite_only_when_asked(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    models["classes"].save("model")
    CLASSED.to_csv("test.csv", index=False)
    for command in (["explain", "model", *PAIR, "--out"], ["evaluate", "model", "test.csv", "--report"]):
        (tmp_path / "page.html").write_text("mine")
        assert main([*command, "page.html"]) == 1 and (tmp_path / "page.html").read_text() == "mine"
        assert main([*command, "page.html", "--overwrite"]) == 0
        assert (tmp_path / "page.html").read_text(encoding="utf-8").startswith("<!DOCTYPE html>")
    assert "Probabilities: " in capsys.readouterr().out


# Each page is opened in a frame, under its own policy, and the outer page reports what the browser made of it.
INSPECT = """<script>onload = () => {
  const seen = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, main = page.querySelector(".eara");
    const style = element => frame.contentWindow.getComputedStyle(element), bare = main.cloneNode(true);
    bare.querySelectorAll("small").forEach(label => label.remove());
    seen[frame.name] = {
      title: page.title, text: bare.textContent, tags: [...page.body.querySelectorAll("*")].map(e => e.localName),
      styled: style(main).maxWidth != "none", spill: page.documentElement.scrollWidth - frame.clientWidth,
      pictures: [...page.images].filter(image => image.naturalWidth).length,
      colours: [main, page.body].map(e => style(e).color), host: style(page.querySelector("p")).marginTop,
      drawing: Math.max(0, ...[...page.querySelectorAll("svg[role=img]")].map(e => e.getBoundingClientRect().height)),
    };
  }
  document.body.textContent = JSON.stringify(seen);
}</script>"""


@pytest.fixture(scope="module")
def browser(models, tmp_path_factory):
    "What Chromium saw of each page, by name."
    folder, pages = tmp_path_factory.mktemp("browser"), {}
    for kind, model in models.items():
        pages[f"explain {kind}"] = model.explain(HOSTILE, "Afebrile. " + "W" * 80).to_html()
    for kind in ("default", "untrained", "classes"):
        pairs = (CLASSED if kind == "classes" else SCORED).head(6).assign(sentence2=HOSTILE, id=HOSTILE)
        pairs.attrs["source"] = f"{HOSTILE}\udcff.csv"
        more = {"checkup": {"model": check_up(lambda texts: [len(b) for _, b in texts])}} if kind == "default" else {}
        pages[f"report {kind}"] = report_of(models[kind], pairs, **more)
    Image.new("RGB", (2, 2)).save(folder / "dot.png")
    slip = "<script>document.title='ran'</script><img src='dot.png'></main>"
    pages["slip"] = pages["explain default"].replace("</main>", slip)
    pages["slip, unguarded"] = pages["slip"].replace("Content-Security-Policy", "nothing")
    guest = models["default"].explain(*PAIR)._repr_html_()
    pages["notebook"] = f'<!DOCTYPE html><body style="color: rgb(1, 2, 3)"><p>The host</p>{guest}'
    return inspected(folder, INSPECT, pages)


PAGES = [*(f"explain {kind}" for kind in KINDS), "report default", "report untrained", "report classes"]


@pytest.mark.parametrize("name", PAGES)
def test_in_a_browser_text_stays_text_and_fits_a_phone(browser, name):
    seen = browser[name]
    assert not {"script", "img", "style", "i", "a"} & set(seen["tags"]) and seen["title"] != "ran"
    assert seen["text"].count(HOSTILE) >= (3 if name.startswith("report") else 1), seen["text"][:400]
    assert seen["styled"] and seen["spill"] <= 0
    assert name == "report classes" or seen["drawing"] > 200


def test_the_policy_stops_markup_that_slips_through(browser):
    assert (browser["slip, unguarded"]["title"], browser["slip, unguarded"]["pictures"]) == ("ran", 1)
    assert (browser["slip"]["title"], browser["slip"]["pictures"]) == ("What the model saw", 0)


def test_in_a_notebook_it_takes_the_themes_colour_and_styles_only_itself(browser):
    seen = browser["notebook"]
    assert seen["styled"] and seen["colours"] == ["rgb(1, 2, 3)"] * 2 and seen["host"] == "16px"
