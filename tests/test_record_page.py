"The page of a record, as a browser shows it, and the commands that find changes."

import re
from collections import namedtuple
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from browser import inspected
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import HashingVectorizer

from eara_nb import RecordPage, change_totals, shorten, track_changes
from eara_nb.data._files import bundled
from eara_nb.data._pairs import read_unlabelled
from eara_nb.tools._cli import main
from eara_nb.tools._record_page import _differences

HOSTILE = "</title></svg></bdi>\"'><script>document.title='ran'</script><img src=x onerror=alert(1)>{{7*7}}&amp;"
NOTES = pd.read_csv(bundled("sample/record.csv"), dtype=str)
WARD = Path(__file__).parent / "cases/ward-round.csv"
Relation = namedtuple("Relation", "relation probability reason")


class Spelling:
    "Stands in for the comparer, and judges by letters alone."

    fingerprint = "spelling"

    def __init__(self, backbone=None, device=None, examples=None):
        pass

    def vectors(self, texts):
        return HashingVectorizer(analyzer="char", ngram_range=(3, 3), n_features=512).transform(texts).toarray()

    def __call__(self, pairs, cosines=None):
        ratios = (SequenceMatcher(None, *pair).ratio() for pair in pairs)
        return [Relation("changed" if r > 0.75 else "same" if r > 0.55 else "unrelated", r, "letters") for r in ratios]


@pytest.fixture(scope="module")
def changes():
    table = track_changes(NOTES, comparer=Spelling(), template=3)
    assert table["status"].nunique() == 6
    return table


phrases = st.lists(st.sampled_from(["no", "No", "2.5", "5", "mg", "ß", "😀", "<", ",", " ", "  ", "_"])).map("".join)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(phrases, phrases)
def test_marks_keep_the_text_and_leave_only_what_is_shared(earlier, later):
    both = _differences(earlier, later)
    assert ["".join(text for text, _ in pieces) for pieces in both] == [earlier, later]
    first, second = ("".join(text for text, differs in pieces if not differs) for pieces in both)
    assert first.casefold().replace(" ", "") == second.casefold().replace(" ", "")


INSPECT = """<script>onload = () => {
  const seen = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, view = frame.contentWindow, all = css => [...page.querySelectorAll(css)];
    const selected = element => { view.getSelection().selectAllChildren(element); return `${view.getSelection()}`; };
    const bare = line => {
      (line = line.cloneNode(true)).querySelectorAll("small, .was").forEach(ours => ours.remove());
      return (line.matches(".paragraph") ? "\\n" : "") + line.textContent;
    };
    const shown = css => all(css).filter(e => e.checkVisibility()).map(e => e.textContent);
    const box = element => element.getBoundingClientRect(), only = page.querySelector(".only");
    seen[frame.name] = {
      title: page.title, text: page.body.textContent, tags: all("body *").map(e => e.localName),
      spill: page.documentElement.scrollWidth - frame.clientWidth, copied: all(".text").map(selected),
      notes: all(".text").map(text => [...text.querySelectorAll(".line")].map(bare).join("\\n")),
      struck: all(".text del").map(e => [e.textContent, view.getComputedStyle(e).textDecorationLine]),
      columns: all(".text tr").map(row => [...row.cells].slice(0, -1).map(e => [e.textContent, box(e).left])),
      indents: Object.fromEntries(all(".line > span > bdi").map(e => [e.textContent, box(e).left])),
      headers: all("article header").map(e => e.innerText), faded: view.getComputedStyle(all(".copied")[0]).color,
      targets: all("a").map(a => page.getElementById(a.getAttribute("href").slice(1))?.localName),
      firsts: all(".line .copied").map(e => [e.firstChild.textContent,
        page.querySelector(e.querySelector("a")?.getAttribute("href") ?? "h1").closest("article")?.textContent]),
      bars: all(".plot .share").map(e => box(e).height / box(e.previousElementSibling).height),
      sources: all(".line .changed").map(e => {
        const [later, was] = [e.firstChild, e.querySelector(".was")];
        return {text: was.textContent, right: box(was).left - box(later).right, down: box(was).top - box(later).bottom};
      }),
    };
    only.focus();
    only.labels[0].click();
    seen[frame.name].switched = {focus: page.activeElement == only && only.tabIndex == 0,
      text: shown(".text :is(.label, span:not(.was) > bdi, del, th)").map(text => text.trim())};
  }
  document.body.textContent = JSON.stringify(seen);
}</script>"""


@pytest.fixture(scope="module")
def browser(changes, tmp_path_factory):
    own = changes[changes["group"] == changes["group"][0]]
    texts = ["group", "id", "sentence", "source_id", "source_sentence", "first_id", "reason", "compared_with"]
    hostile = own.assign(**{name: own[name] + HOSTILE + "W" * 80 for name in texts})
    pages = dict.fromkeys(["phone", "desk"], RecordPage(changes).to_html()) | {"hostile": RecordPage(hostile).to_html()}
    pages["notebook"] = f'<!DOCTYPE html><body style="color: #fff">{RecordPage(own)._repr_html_()}'
    pages |= {"ward": RecordPage(track_changes(WARD, comparer=Spelling())).to_html()}
    pages["whole"] = RecordPage(changes[changes["status"] != "removed"]).to_html()
    return inspected(tmp_path_factory.mktemp("browser"), INSPECT, pages, {"desk": 1280, "ward": 1280})


def test_the_notes_keep_their_layout_and_are_copied_without_our_words(browser):
    notes = NOTES.assign(date=pd.to_datetime(NOTES["date"])).sort_values(["patient", "date"])
    assert browser["whole"]["notes"] == notes["text"].tolist()
    copied = [text.replace("-", " ").split() for text in browser["desk"]["copied"]]
    assert copied == notes["text"].str.replace("-", " ").str.split().tolist()
    for header, note in zip(browser["desk"]["headers"], notes.itertuples(), strict=True):
        assert f"{note.date.day} {note.date:%b %Y}" in header and f"{note.patient}, note {note.note_id}" in header


@pytest.mark.parametrize("width", ["phone", "desk"])
def test_the_switch_leaves_all_that_is_no_copy_under_its_heading(browser, changes, width):
    is_news, is_heading = ~changes["status"].isin(["copied", "template"]), changes["reason"] == "heading"
    stays = is_news | (is_heading & is_heading.cumsum().isin(is_heading.cumsum()[is_news]))
    assert browser[width]["switched"] == {"focus": True, "text": changes["sentence"][stays].tolist()}
    assert browser[width]["struck"] == [
        [text, "line-through"] for text in changes.query("status == 'removed'")["sentence"]
    ]


def test_tables_and_lists_look_as_they_did_and_keep_their_titles_under_the_switch(browser):
    heads, first = browser["ward"]["columns"][:2]
    assert [text for text, _ in first] == ["WBC", "17.8", "", "K/uL", "4.0-11.0"]
    assert [left for _, left in heads] == [left for _, left in first]
    indents = browser["ward"]["indents"]
    assert indents["Dispo: Floor"] < indents["Atrial fibrillation"] < indents["Sliding scale insulin."]
    left = "|".join(browser["ward"]["switched"]["text"])
    assert "|Atrial fibrillation|Rate not controlled on metoprolol.|" in left and "|Lungs:|Diffuse expiratory" in left
    assert left.count("Test|Today|Prior") == 5 and left.count("Sliding scale") == 1


def test_a_note_says_what_it_was_compared_with():
    texts = {"a": "Plan: Rest.", "b": "Findings: Clear.", "c": "Plan: Rest.", "d": "Plan: Walk."}
    days = ["2024-03-01", "2024-03-02", "2024-03-03", "2024-03-03"]
    notes = pd.DataFrame({"patient": "p", "id": list(texts), "date": days, "text": list(texts.values())})
    with pytest.warns(UserWarning, match="same date and time"):
        page = RecordPage(track_changes(notes, comparer=Spelling())).to_html()
    tied = "Compared with 1 Mar. Not compared with the other notes of the same time."
    told = ["Not compared: no note is earlier.", "Not compared: no earlier note is like it.", tied, tied]
    assert re.findall(r'compared">(.*)</span>', page) == told


FOLLOW = """<script>onload = () => {
  const view = frames[0], page = view.document, seen = {};
  const follow = link => {
    link.focus();
    const by_keyboard = page.activeElement == link && link.tabIndex == 0;
    view.location.hash = link.getAttribute("href");
    const target = page.querySelector(":target"), top = target.getBoundingClientRect().top;
    return {by_keyboard, patient: page.elementFromPoint(900, 200).closest(".patient").querySelector("h2").textContent,
      in_view: target.checkVisibility() && 30 < top && top < view.innerHeight - 30,
      marked: view.getComputedStyle(target).outlineStyle != "none", text: target.innerText};
  };
  seen.patient = follow(page.querySelectorAll(".patients a")[17]);
  seen.newest = follow(page.querySelector("#patient-18 .newest"));
  page.querySelector(".only").click();
  seen.source = follow(page.querySelector("#note-18-3 .was a"));
  document.body.textContent = JSON.stringify(seen);
}</script><style>iframe { height: 700px }</style>"""


def test_links_land_where_they_say_on_a_long_page(tmp_path):
    lines = "Plan:\n" + "\n".join(f"- Check bed {n} of the ward." for n in range(40))
    texts = [lines, lines, lines.replace("bed 33", "bed 99")]
    notes = [(f"P{n}", f"2024-03-0{day}", text) for n in range(1, 31) for day, text in enumerate(texts, 1)]
    changes = track_changes(pd.DataFrame(notes, columns=["patient", "date", "text"]), comparer=Spelling(), template=0)
    seen = inspected(tmp_path, FOLLOW, {"long": RecordPage(changes).to_html()}, {"long": 1280})
    assert len(changes) > 3000 and seen["newest"]["text"].startswith("3 Mar 2024")
    for link in seen.values():
        assert (link["patient"], link["in_view"], link["by_keyboard"]) == ("Patient P18", True, True)
    assert seen["source"]["marked"] and seen["source"]["text"].startswith("Check bed 33")


def test_a_change_has_its_source_beside_it_or_on_a_phone_below(browser, changes):
    sources = changes.query("status == 'changed'")["source_sentence"]
    for desk, phone, source in zip(browser["desk"]["sources"], browser["phone"]["sources"], sources, strict=True):
        assert source in desk["text"] and "Changed · " in desk["text"]
        assert desk["right"] > 0 and desk["down"] < 100 and 0 <= phone["down"] < 20


def test_links_lead_to_where_a_copy_first_appeared(browser, changes):
    assert set(browser["desk"]["targets"]) == {"h1", "section", "article", "span"}
    firsts = changes.query("status == 'copied'").groupby("sentence")["first_id"].agg(set)
    linked = [(run, note) for run, note in browser["desk"]["firsts"] if note]
    assert len(linked) > 20 and all(any(f"note {id}" in note for id in firsts[run]) for run, note in linked)


def test_the_plot_and_the_headers_give_the_share_that_is_new(browser, changes):
    shares = change_totals(changes)["share_new"]
    assert browser["desk"]["bars"] == pytest.approx(shares.tolist(), abs=0.01)
    assert [re.search(r"(\d+)% new", text)[1] for text in browser["desk"]["headers"]] == [
        f"{s:.0%}"[:-1] for s in shares
    ]


def test_faded_text_is_legible_and_follows_a_notebooks_theme(browser):
    *black, opacity = map(float, re.findall(r"[\d.]+", browser["desk"]["faded"]))
    luminance = ((1 - opacity + 0.055) / 1.055) ** 2.4
    assert black == [0, 0, 0] and 4.5 < 1.05 / (luminance + 0.05) < 7  # WCAG's contrast, on white
    assert browser["notebook"]["faded"].startswith("color(srgb 1 1 1")


def test_text_stays_text_and_fits_a_phone(browser):
    seen = browser["hostile"]
    assert not {"script", "img", "style"} & set(seen["tags"]) and seen["title"] == "What is new in the record"
    assert seen["text"].count(HOSTILE) > 100 and "it can miss a change" in seen["text"]
    assert [name for name, each in browser.items() if each["spill"] > 0] == []


@pytest.fixture
def eara(tmp_path, monkeypatch, capsys):
    "Run a line in a folder that holds the record. It gives the status, the output and the messages."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("eara_nb.meaning._compare.Comparer", Spelling)
    NOTES.to_csv("notes.csv", index=False)
    return lambda line: (main(line.split()), *capsys.readouterr())


ALL = "changes notes.csv --template 3 --out a.parquet --note-totals b.csv --patient-totals c.json --report d.html"
ALL += " --shorten e.csv"
FILES = ["a.parquet", "b.csv", "c.json", "d.html", "e.csv", "notes.csv"]


def files():
    return sorted(map(str, Path().iterdir()))


def test_changes_writes_what_python_gives(eara, changes):
    status, out, err = eara(ALL)
    assert (status, out, files()) == (0, "", FILES) and f"{sum(changes['status'] == 'new')} new" in err
    assert_same = partial(pd.testing.assert_frame_equal, check_dtype=False, atol=1e-6)
    assert_same(pd.read_parquet("a.parquet"), changes.drop(columns="layout"))
    assert_same(short := pd.read_csv("e.csv", parse_dates=["date"], keep_default_na=False), shorten(changes))
    assert f"{1 - short['text'].str.len().sum() / NOTES['text'].str.len().sum():.0%})" in err
    assert_same(pd.read_csv("b.csv", parse_dates=["date"]), change_totals(changes))
    assert_same(pd.read_json("c.json"), change_totals(changes, "patient"))
    assert Path("d.html").read_text(encoding="utf-8") == RecordPage(changes).to_html()


def test_changes_goes_on_after_a_failure_at_the_very_end(eara, monkeypatch):
    def flush(draft):
        if "parquet" in draft.parent.name:
            raise OSError("the disk is gone")

    with monkeypatch.context() as patch:
        patch.setattr("eara_nb.data._files._flush", flush)
        assert eara(ALL)[0] == 1
    Path(".a.parquet.0123abcd.part").write_text("as a kill leaves it")
    monkeypatch.delattr(Spelling, "vectors")
    status, _, err = eara(ALL)
    assert (status, files()) == (0, FILES) and "Going on from the 3 patient" in err


def test_too_large_a_report_is_refused_before_any_comparing(eara, monkeypatch):
    monkeypatch.setattr("eara_nb.tools._record_page.MOST_SENTENCES", 100)
    monkeypatch.delattr(Spelling, "vectors")
    status, out, err = eara("changes notes.csv --report d.html")
    assert (status, out, files()) == (1, "", ["notes.csv"]) and "up to 100 sentences" in err


def test_compare_keeps_every_row_and_column_whatever_the_labels(eara, monkeypatch):
    monkeypatch.setattr("eara_nb.data._pairs.read_unlabelled", partial(read_unlabelled, size=2))
    pairs = pd.DataFrame({"sentence1": "Take 5 mg daily.", "sentence2": ["Take 9 mg daily.", "NA", "Rash."]})
    pairs = pairs.assign(label=["odd", "", "3"], relation=["007", "b", "c"], input_relation="mine")
    pairs.to_csv("pairs.csv", index=False)
    assert eara("compare pairs.csv --out pairs.csv --overwrite")[0] == 0
    rows = pd.read_csv("pairs.csv", dtype=str, keep_default_na=False)
    assert rows.iloc[:, :5].equals(pairs.rename(columns={"relation": "input_input_relation"}))
    assert rows["relation"].tolist() == ["changed", "unrelated", "unrelated"]
