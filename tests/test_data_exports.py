"""What people export: notes in markup, labelling tools' files, formatted workbooks, raters' columns and odd headers."""

import base64
import csv
import gzip
import html
import io
import json
from datetime import datetime
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb import Glossary, InputError, Tagger, add_paraphrases, read_corpus, read_pairs, tag
from eara_nb.data._corpora import read_collection
from eara_nb.data._markup import plain_text
from eara_nb.data._pairs import read_unlabelled
from eara_nb.data._sentences import split_sentences
from eara_nb.data._shown import shown
from eara_nb.words._glossary import default_glossary
from eara_nb.words._tagger import default_tagger
from eara_nb.words._umls import umls_names

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
quick = settings(derandomize=True, deadline=None, max_examples=20, database=None)
CASES = Path(__file__).parent / "cases"  # invented, and model-labelled
EXPECTED = json.loads((CASES / "expected.json").read_text())
NAMES = ["sentence1", "sentence2", "label"]
words = st.sampled_from(["rash", "<90", "a<b", ">", "&", "&lt;", "<p>", "{x}", "\\par", "µg", "発熱", "😀", '"'])
paragraphs = st.lists(st.lists(words, min_size=1, max_size=5).map(" ".join), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")

    def save(content, name="file.csv"):
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return folder / name

    return save


@pytest.mark.parametrize("name", [name for name, right in EXPECTED.items() if "expect" not in right])
def test_the_cases(name):
    if "sentences" in (right := EXPECTED[name]):
        assert list(read_corpus(CASES / name)) == right["sentences"]
    else:
        columns = ["1", "2", "3"] if name == "unusual-header.csv" else None
        assert read_pairs(CASES / name, columns)[NAMES].values.tolist() == right["pairs"]


@pytest.mark.parametrize(
    "case",
    [
        *map(json.loads, (CASES / "sentences.jsonl").read_text().splitlines()),
        {"text": "--Walks daily\n\uf0b7\tEats well\n1.Aspirin", "sentences": ["Walks daily", "Eats well", "Aspirin"]},
        {"text": "+cough\n-fever\n-2 SD", "sentences": ["+cough", "-fever", "-2 SD"]},
        {"text": "-fever, -chills\n-ve swab", "sentences": ["-fever, -chills", "-ve swab"]},
        {"text": "NO RASH.GREW S. AUREUS.", "sentences": ["NO RASH.", "GREW S. AUREUS."]},
        {
            "text": "Has hepatitis B.Pain is 5.Any falls?No.",
            "sentences": ["Has hepatitis B.", "Pain is 5.", "Any falls?", "No."],
        },
        {"text": "Wild-type S. pombe on cv. Desiree.", "sentences": ["Wild-type S. pombe on cv. Desiree."]},
    ],
)
def test_sentences(case):
    assert split_sentences(case["text"]) == case["sentences"]


@quick
@given(st.text("aB.C 1-*+\n?)", max_size=30))
def test_splitting_loses_no_letter_and_gives_no_empty_sentence(text):
    pieces = split_sentences(text.replace(")", " )"))
    assert all(pieces) and list(filter(str.isalpha, "".join(pieces))) == list(filter(str.isalpha, text))


@quick
@given(
    paragraphs,
    st.sampled_from(["<p>{}</p>", "<LI CLASS='a>b'><b>{}</b>", "<div>\n{}<del>no</del></div>", "{}<br/><br>"]),
)
def test_text_comes_back_from_html(texts, form):
    page = "<style>p {x: 1}</style><!-- <p>no</p> -->" + "".join(form.format(html.escape(text)) for text in texts)
    assert [line.removeprefix("* ") for line in plain_text(page).splitlines() if line] == texts


@quick
@given(paragraphs)
def test_text_comes_back_from_rtf(texts):
    def escaped(text):
        units = memoryview(text.encode("utf-16-le")).cast("h")
        return "".join("\\" * (chr(u) in "\\{}") + chr(u) if 0 < u < 128 else f"\\u{u}?" for u in units)

    assert (
        plain_text(r"{\rtf1\ansi{\fonttbl{\f0 Arial;}}\f0 " + "\\par\n".join(map(escaped, texts)) + "}").split("\n")
        == texts
    )


@settings(quick, max_examples=200)
@given(
    st.lists(
        st.sampled_from(
            [
                *"<>/{}\\ a'",
                "{\\rtf1",
                "\\u",
                "\\uc",
                "\\'8",
                "-9999999",
                "<p>",
                "<![",
                "<s>",
                "</s>",
                "\\pict\\bin",
                "&#",
            ]
        )
    )
)
def test_any_markup_is_read_or_refused(pieces):
    try:
        plain_text("".join(pieces), "a.csv").encode()
    except InputError as error:
        assert "a.csv" in str(error)


def test_text_between_two_rtf_links_is_kept():
    link = r'{\field{\*\fldinst{HYPERLINK "x"}}{\fldrslt{\ul the scan}}}'
    assert plain_text(rf"{{\rtf1 See {link}, no mass, and {link}.}}") == "See the scan, no mass, and the scan."


def document(text, kind="text/plain", charset="utf-8", **fields):
    attachment = {
        "contentType": f"{kind}; charset={charset}",
        "data": base64.encodebytes(text.encode(charset)).decode(),
    }
    return {"resourceType": "DocumentReference", "id": "n", "content": [{"attachment": attachment}], **fields}


@quick
@given(paragraphs, st.sampled_from(["utf-8", "utf-16"]), st.sampled_from(["lines", "list", "bundle"]))
def test_text_comes_back_from_fhir(saved, texts, charset, layout):
    notes = [
        document(f"<p>{html.escape(text)}</p>", "text/html", charset, id=str(n), subject={"reference": "Patient/07"})
        for n, text in enumerate(texts)
    ]
    content = {
        "lines": "\n".join(map(json.dumps, notes)),
        "list": notes,
        "bundle": {"resourceType": "Bundle", "entry": [{"resource": note} for note in notes]},
    }
    found = read_collection(saved(content[layout], "notes.json"), group="patient", whole=True)
    assert found[["group", "sentence"]].values.tolist() == [["Patient/07", text] for text in texts]


def test_fhir_notes_that_are_not_at_hand(saved):
    linked = document("") | {"content": [{"attachment": {"url": "Binary/b"}}]}
    binary = {"resourceType": "Binary", "id": "b", **document("No rash.")["content"][0]["attachment"]}
    with pytest.warns(UserWarning, match="1 with only a link, a PDF"):
        assert list(read_corpus(saved([linked, binary, document("%PDF", "application/pdf")], "a.json"))) == ["No rash."]
    bad = document("") | {"content": [{"attachment": {"data": "Secret!"}}]}
    for content, cause in [
        ([linked], "no FHIR note"),
        ([bad], "note n: an attachment"),
        ([linked | {"content": 3}], "not FHIR"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_corpus(saved(content, "a.json"))


def test_a_folder_of_every_kind_of_note(tmp_path):
    for name, content in {
        "a.html": "<html><title>Note</title>\n<body>Wound\nis dry.<table><tr><td>Na</td><td>140</td></table>",
        "b.rtf": r"{\rtf1 Walks well.\par K\cell 4.1\cell\row}",
        "c.txt": "<div>No fever.</div>",
        "d.json": json.dumps(document("Eats well.")),
        "e.json": '{"text": "Not a note."}',
    }.items():
        (tmp_path / name).write_text(content)
    with pytest.warns(UserWarning, match=r"and not these: 1 \.json"):
        found = list(read_corpus(tmp_path))
    assert found == ["Wound is dry.", "Na | 140", "Walks well.", "K | 4.1", "No fever.", "Eats well."]


@pytest.mark.parametrize(
    "content",
    [
        '<?xml version="1.0"?>\n<pairs/>',
        "<pairs>\n<pair>a, b</pair>\n</pairs>",
        "{\\rtf1 a,b}",
        "<!-- a -->\n<a/>",
        "<all-pairs>\n",
        '<pairs a="1"\n b="2">',
    ],
)
def test_markup_is_no_table(saved, content):
    with pytest.raises(InputError, match=r"is (XML|RTF)"):
        read_pairs(saved(content))


def test_markup_in_pairs_is_reported(saved):
    with pytest.warns(UserWarning, match="hold HTML"):
        read_pairs(saved("s1,s2\n<p>Dry.</p>,Wet.\n", "marked.csv"))


def test_a_workbook_reads_as_it_is_shown():
    ((table, _),) = read_unlabelled(CASES / "padded-ids.xlsx")
    assert table[["id", "seen"]].values.tolist() == [["00007", "2026-03-04"], ["00012", "2026-03-05"]]
    assert read_pairs(CASES / "padded-ids.xlsx")["label"].tolist() == [0.8, 0.1]


@quick
@given(
    st.datetimes(datetime(1900, 3, 1)),
    st.integers(0, 10**9),
    st.integers(2, 9),
    st.text('0#ymdhs."\\[];_AM/P ', max_size=9),
)
def test_formats_agree_with_pythons_own(moment, number, width, any_format):
    assert shown(number, "0" * width) == str(number).zfill(width)
    for ours, theirs in [("dd/mm/yyyy", "%d/%m/%Y"), ("ddd dd-mmm-yy hh:mm:ss AM/PM", "%a %d-%b-%y %I:%M:%S %p")]:
        assert shown(moment, ours) == moment.strftime(theirs)
    assert shown(moment, any_format) is not None and shown(number + 0.25, any_format) == str(number + 0.25)
    assert str(number) in "".join(filter(str.isdecimal, shown(number, any_format.replace('"', "").replace("\\", ""))))


def test_a_merged_header_is_asked_about(saved):
    file, sheet = CASES / "merged-header.xlsx", openpyxl.load_workbook(CASES / "merged-header.xlsx").active
    csv.writer(text := io.StringIO()).writerows(sheet.values)
    for source in (file, saved(text.getvalue()), pd.read_excel(file)):
        with pytest.raises(InputError, match=r"merged header.*`columns`"):
            read_pairs(source)
    assert read_pairs(file, ["1", "2", "3", "4"])["label"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("names", "label"),
    [
        ("rater1,rater2,raters", 1.5),
        ("Rater 1,Rater 2,rater_count", 1.5),
        ("raterA,raterB,n_raters", 1.5),
        ("annotator_ann,annotator_ben,Annotator JS", 4),
        ("JS score,AB score,score_sd", 1.5),
        ("rater1_score,rater2_score,rater1_id", 1.5),
        ("scorer,rater_id,ratings", 9),
        ("rater1,rater2,rater1_minutes", 1.5),
        ("rater_alice,rater_bob,rater_batch", 1.5),
        ("rater1_clarity,rater2_clarity,ward", 1.5),
        ("rater1,rater2,rater_speed", "ask"),
        ("rater_AB,rater_JS,rater_JS_certainty", "ask"),
        ("score1,score2,scored", "ask"),
        ("index,id,entailment", 9),
        ("entailment,neutral,contradiction", None),
        ("score_bert,score_tfidf,raters", None),
        ("score1,score2,score_bert", "ask"),
        ("rater1,rater2,raterjs", "ask"),
        ("rater_AB,rater_JS,rater_SD", "ask"),
    ],
)
def test_which_columns_are_averaged(saved, names, label):
    file = saved(f"s1,s2,{names}\nRash.,Hives.,1,2,9\n")
    if label == "ask":
        with pytest.raises(InputError, match="`columns`"):
            read_pairs(file)
    else:
        assert read_pairs(file).iloc[0].get("label") == label


def test_a_header_is_neither_invented_nor_made_a_row(saved):
    below = "The cough is dry today.\nThe wound is clean.\n"
    for first, count in [("Afebrile", 3), ("No new complaints", 3), ("Chief Complaint", 2), ("visit_story", 2)]:
        assert len(list(read_corpus(saved(f"{first}\n{below}")))) == count, first
    assert list(read_corpus(saved("p1,No fever\np2,The cough is dry.\n"), "2")) == ["No fever", "The cough is dry."]
    assert list(read_corpus(saved("Zimmer,Befund\n4,No fever\n5,Dry cough\n"), "2")) == ["No fever", "Dry cough"]
    for content in [
        (CASES / "unusual-header.csv").read_text(),
        "vorher,nachher,Urteil\nno fever,afebrile,ja\n",
        "old,new\na,b\n",
        "Old wording,New wording,Do they mean the same?\nno fever,afebrile,yes\ndry cough,knee pain,no\n",
    ]:
        with pytest.raises(InputError, match="`columns`"):
            read_pairs(saved(content))
    with pytest.warns(UserWarning, match="first row was taken for data"):
        assert len(read_pairs(saved("aspirin,ASA\nheart attack,MI\n", "short.csv"))) == 2
    assert len(read_pairs(saved("no fever,afebrile,yes\ndry cough,knee pain,no\n"))) == 2


@quick
@given(
    st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=3), min_size=1, max_size=3),
    st.sampled_from(["rating", "number"]),
)
def test_label_studio_ratings_are_averaged(saved, ratings, control):
    def annotation(rating, skipped=False):
        return {"was_cancelled": skipped, "result": [{"from_name": "how_alike", "value": {control: rating}}]}

    texts = {"text_1": "Rash.", "text_2": "Hives."}
    tasks = [{"data": texts, "annotations": [*map(annotation, row), annotation(9, True)]} for row in ratings]
    assert read_pairs(saved(tasks, "a.json"))["label"].tolist() == pytest.approx([sum(r) / len(r) for r in ratings])


def test_a_label_that_was_imported_is_not_taken_for_the_answer(saved):
    def task(control, *ratings):
        results = [{"result": [{"from_name": control, "value": {"rating": rating}}]} for rating in ratings]
        return {"data": {"s1": "Rash.", "s2": "Hives.", "label": 1}, "annotations": results}

    for control in ("label", "rating", "how_alike"):
        assert read_pairs(saved([task(control, 5)], "a.json"))["label"].tolist() == [5]
    assert read_pairs(saved([task("label", 5), task("label")], "a.json"))["label"].tolist() == [5]
    with pytest.raises(InputError, match="the answers may be in label or in another column"):
        read_pairs(saved("annotation_id,s1,s2,label,how_alike\n1,Rash.,Hives.,1,5\n", "imported.csv"))


@quick
@given(st.lists(st.sampled_from(["same", "not same", "4"]), min_size=1, max_size=3), st.sampled_from(["label", "cats"]))
def test_doccano_gives_its_one_label(saved, labels, field):
    record = {"id": 1, "text": "Rash.", "text2": "Hives.", field: labels, "Comments": []}
    file = saved(json.dumps(record) + "\n", "a.jsonl")
    if len(labels) == 1:
        assert read_pairs(file)[NAMES].values.tolist() == [["Rash.", "Hives.", 4 if "4" in labels else labels[0]]]
    for several in [file] * (len(labels) > 1) + [saved("text,text2,label\nRash.,Hives.,same#other\n")]:
        with pytest.raises(InputError, match="the label is a list"):
            read_pairs(several)


def test_labels_that_are_disputed_are_refused(saved):
    def task(*choices):
        results = ([{"from_name": "label", "value": {"choices": [choice]}}] for choice in choices)
        return {"data": {"s1": "Rash.", "s2": "Hives."}, "annotations": [{"result": result} for result in results]}

    assert read_pairs(saved([task("same", "same")], "a.json"))["label"].tolist() == ["same"]
    with pytest.raises(InputError, match="record 2: the label is a list"):
        read_pairs(saved([task("same"), task("same", "other")], "a.json"))


@quick
@given(
    st.lists(
        st.tuples(st.sampled_from(['"Hi," he said.', "A cat sits.", 'A 2" nail']), st.integers(0, 2)),
        min_size=1,
        max_size=6,
    )
)
def test_the_original_stsb_layout(saved, rows):
    lines = [
        ["main-news", "MSRpar", "2012test", "0007", "4.250", text, "A dog.", *["a source"] * extra]
        for text, extra in rows
    ]
    file = saved("".join("\t".join(line) + "\n" for line in lines), "sts-test.csv")
    file.write_text(file.read_text().replace("4.250", "4,25" if len(rows) % 2 else "4.25E+00"))
    for columns in (None, ["6", "7", "5"]):
        assert read_pairs(file, columns)[NAMES].values.tolist() == [[text, "A dog.", 4.25] for text, _ in rows]


def test_words_in_capitals_are_no_abbreviations_even_to_a_stored_tagger_or_glossary():
    text = "AFEBRILE, SHE BEGAN TO SOB OVER HER HEARING AIDS. HAS AIDS AND SOB."
    explained = add_paraphrases(text)
    assert "TO SOB OVER" in explained and "AND SOB (shortness" in explained and add_paraphrases(explained) == explained
    assert [text[start - 4 : end] for start, end, _ in tag(text) if text[start:end] in ("AIDS", "SOB")] == [
        "HAS AIDS",
        "AND SOB",
    ]
    for kind, new in [(Tagger, default_tagger()), (Glossary, default_glossary())]:
        old = kind.from_state(new.state() | {"version": 1})
        assert old(text) == new(text) and old.state() == new.state()


@quick
@given(st.lists(st.tuples(words, st.sampled_from(["ENG", "SPA"]), st.sampled_from("NOEY"), st.booleans()), max_size=5))
def test_umls_gives_its_current_english_names(saved, rows):
    rows = [("Zorbex rash", "ENG", "N", True), *rows]
    lines = (
        f"C{n}|{lat}|P|L|PF|S|Y|A||||MSH|MH|D|{text}|0|{hide}|256|\n" for n, (text, lat, hide, _) in enumerate(rows)
    )
    kinds = (f"C{n}|{'T047' if row[3] else 'T033'}|B|Name|AT||\n" for n, row in enumerate(rows))
    found = umls_names(saved("".join(lines), "MRCONSO.RRF"), saved("".join(kinds), "MRSTY.RRF"))
    assert [name.text for name in found] == [text for text, *rest in rows if rest == ["ENG", "N", True]]


def test_umls_feeds_the_tagger(tmp_path):
    (folder := tmp_path / "META").mkdir()
    (folder / "MRCONSO.RRF.gz").write_bytes(gzip.compress(b"C1|ENG|P|L|PF|S|Y|A||||MSH|MH|D|Zorbex rash|0|N||\n"))
    with pytest.raises(InputError, match="has no MRSTY"):
        Tagger(umls=tmp_path)
    (folder / "MRSTY.RRF").write_text("C1|T184|A|Sign or Symptom|AT||\n")
    assert Tagger(umls=tmp_path, defaults=False)("A zorbex rash.") == [(2, 13, "symptom")]
