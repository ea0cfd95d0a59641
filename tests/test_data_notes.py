"""Notes as record systems export them: every live word comes out once, in order, under the right patient."""

import base64
import csv
import html
import json
import random
import re
import warnings
from pathlib import Path

import pandas as pd
import pytest

from eara_nb import File, InputError, read_corpus, read_pairs, track_changes
from eara_nb.data._corpora import read_collection
from eara_nb.data._records import open_records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPORTS = Path(__file__).parent / "cases/exports"  # invented, and model-labelled
RECORDS = Path(__file__).parent / "cases/records"
TEN, TWENTY, SIGNED = "Dose is 10 mg.", "Dose is 20 mg.", "Signed by Dr. Ash."


def notes_of(source, **options):
    with open_records(source, **options) as records:
        return {
            patient.name: ["|".join(item.text for item in note.items) for note in patient.notes] for patient in records
        }


@pytest.mark.parametrize(
    ("file", "right"),
    [
        (EXPORTS / "synthea", {"Patient/1": [TEN], "Patient/2": [TWENTY]}),
        *((EXPORTS / name, {"Patient/1": [TEN, TWENTY]}) for name in ("bulk", "f_refs.json")),
        (EXPORTS / "f_sameid.json", {"Patient/1": ["Chest film is clear.", TWENTY]}),
        (EXPORTS / "f_creation.json", {"Patient/1": [TEN]}),
        (EXPORTS / "f_1252.json", {"Patient/1": ["Temp 38 °C.", TWENTY]}),
        (
            EXPORTS / "addendum.csv",
            {"P": [f"Start warfarin 5 mg.|Allergic to penicillin.|{SIGNED}|Addendum: INR is 2.1.|{SIGNED}"]},
        ),
        (
            EXPORTS / "epic_linenbr.csv",
            {"Z1": ["Left knee swollen.|No erythema.|Warm.|Right knee normal.|No erythema.", TWENTY]},
        ),
        (EXPORTS / "idnull.csv", {"P": [f"{TEN}|No fever.", f"{TWENTY}|No fever."]}),
        (EXPORTS / "epic_mid.csv", {"Z1": ["He is well.|He has no chest pain.|Take warfarin 10 mg daily."] * 2}),
        (EXPORTS / "epic_rtf.csv", {"Z1": [f"He is well.|{TEN}|Plan: rest."]}),
        (EXPORTS / "epic_rev.csv", {"Z1": ["He is well.|Start aspirin.|Return soon."]}),
        (EXPORTS / "rtf.csv", {"P": ["Levothyroxine 50 mg.", "Levothyroxine 50 µg.|Dose 20 mg."]}),
        (EXPORTS / "checkbox.csv", {"P": ["[ ] Chest pain", "[x] Chest pain"]}),
        (EXPORTS / "patname.csv", {"1": [TEN], "2": [TWENTY]}),
        (EXPORTS / "folder", {"P1": [TEN, TWENTY], "P2": [TEN]}),
        (EXPORTS / "folder/P1", {"this folder": [TEN, TWENTY]}),
        (EXPORTS / "stray_early.csv", {"P": ["He’s well.", "Temp 38 °C.|Dose 50 µg.|INR ≥ 2."]}),
        *((EXPORTS / f"{name}.csv", {"P": [TEN, TWENTY]}) for name in ("et", "ist", "js", "datetime_cols2")),
        (EXPORTS / "pd99.json", {"7": [TEN, TWENTY]}),
        (RECORDS / "day-only-with-zone.csv", {"P1": ["Oxygen is at 4 L.", "Oxygen is at 1 L."]}),
        (RECORDS / "fhir-period.ndjson", {"Patient/P1": [f"Levothyroxine {n} mcg daily." for n in (50, 100)]}),
        (
            RECORDS / "fhir-superseded.ndjson",
            {"Patient/P1": ["There is a mass in the right kidney.|The bladder is normal."]},
        ),
        (RECORDS / "revision-order.csv", {"P1": ["He is alert.|Give furosemide 80 mg."]}),
        (RECORDS / "mark-dates.csv", {"P1": [f"Surgery is set for 2150-{day}." for day in ("3-14", "4-22")]}),
        (RECORDS / "text-checkbox.csv", {"P1": [f"Screening|{box} Recent fall|□ Weight loss" for box in "□■"]}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_cases(file, right):
    assert notes_of(file) == right


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("subject.csv", "row 1: the subject looks like a title"),
        ("sci.csv", "row 1: the patient has been rounded"),
        ("nullpat.csv", "row 1: the patient is empty, or is a word for that"),
        ("yymon.csv", "row 1: the date is ambiguous"),
        ("mixed_sep.csv", "row 2: the date is ambiguous"),
    ],
)
def test_the_cases_that_are_asked_about(name, cause):
    with pytest.raises(InputError, match=cause):
        notes_of(EXPORTS / name)


def test_the_other_cases():
    assert list(read_corpus(EXPORTS / "rtf-in-xml.csv")) == ["The elbow bends fully.", "No swelling."]
    assert read_collection(EXPORTS / "visit_id.csv")["id"].nunique() == 2
    assert read_pairs(EXPORTS / "ls_numchoice.json")["label"].tolist() == [4.5, 1]
    with pytest.warns(UserWarning, match="2 of 3 rows have no label"):
        assert read_pairs(EXPORTS / "ls_unlab.json")["label"].tolist() == [4]
    for name in ("sci.csv", "nullpat.csv"):
        with pytest.raises(InputError, match="row 1: the patient"):
            read_collection(EXPORTS / name, group="patient")


# Each writer below saves the same notes, with text that is not live beside them. A note is (patient, day, lines).
WORDS = ["no", "rash", "warfarin", "10", "2.5", "µg", "≥", "<90", "a&b", "{x}", "é", "left", "was", "dry"]
DEAD = "Stop heparin."


def random_notes(chance):
    def line():
        return f"Has {' '.join(chance.choices(WORDS, k=chance.randint(1, 6)))} n{chance.getrandbits(30)}."

    days = [(patient, f"2024-03-0{day}") for patient in ("p1", "p2", "p3") for day in range(1, chance.randint(2, 4))]
    return [(patient, day, [line() for _ in range(chance.randint(1, 4))]) for patient, day in days]


def as_plain(lines, chance):
    return chance.choice(["\n", "\r\n", " ", "\n\n", "\n- "]).join(lines)


def as_hl7(lines, chance):
    return "".join(line.replace("&", "\\T\\") + "\\.br\\" for line in lines)


def as_html(lines, chance):
    forms = [
        "<p>{}</p>",
        "<div><b>{}</b></div>",
        "{}<br/>",
        "<ul><li><ul><li>{}</ul></ul>",
        "<table><tr><td>{}</table>",
    ]
    dead = ["<s>{}</s>", "<p hidden>{}</p>", "<!-- {} -->", "<i style='display: none'>{}</i>", "<b class=old>{}</b>"]
    parts = (chance.choice(forms).format(html.escape(line)) + chance.choice(dead).format(DEAD) for line in lines)
    return "<html><style>.old {text-decoration: line-through}</style>" + "".join(parts) + "</html>"


def as_rtf(lines, chance):
    spelled = {"µ": ["{\\f1 m}", "\\'b5", "\\u181?"], "≥": ["{\\f1\\'b3}", "\\u8805\\'3f"], "é": ["\\'e9"]}
    spelled |= {"{": ["\\{"], "}": ["\\}"]}
    dead = ["{\\strike %s}", "\\v %s\\v0 ", "{\\deleted %s}", "\\striked1 %s\\plain ", "{\\*\\annotation %s}"]
    texts = ("".join(chance.choice(spelled.get(letter, letter)) for letter in line) for line in lines)
    body = "".join(text + chance.choice(dead) % DEAD + "\\par " for text in texts)
    return "{\\rtf1\\ansi{\\fonttbl{\\f0 Arial;}{\\f1\\fcharset2 Symbol;}}" + body + "}"


def table(folder, rows, chance, names="patient note_id date text"):
    chance.shuffle(rows)
    with (folder / "notes.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([names.split(), *rows])
    return folder / "notes.csv"


def a_row_each(folder, notes, form, chance):
    return table(folder, [(patient, day, day, form(lines, chance)) for patient, day, lines in notes], chance)


def with_addenda(folder, notes, form, chance):
    rows = [
        (patient, day, f"{day} 1{n}:00", form([line], chance))
        for patient, day, lines in notes
        for n, line in enumerate(lines)
    ]
    return table(folder, rows, chance)


def cut_and_revised(folder, notes, form, chance):
    rows, size = [], chance.randint(20, 40)
    for patient, day, lines in notes:
        for revision, text in [(9, form([DEAD, *lines], chance)), (10, form(lines, chance))]:
            pieces = [text[start : start + size] for start in range(0, len(text), size)]
            rows += [(patient, day, revision, day, n, piece) for n, piece in enumerate(pieces, 1)]
    return table(folder, rows, chance, "patient note_id revision_id date line text")


def a_file_each(folder, notes, form, chance):
    for patient, day, lines in notes:
        (folder / patient).mkdir(exist_ok=True)
        (folder / patient / f"{day}.txt").write_bytes(form(lines, chance).encode(chance.choice(["utf-8", "utf-16"])))
    return folder


def fhir(folder, notes, form, chance):
    resources = [{"resourceType": "Observation", "note": "x" * 5000}] * 3
    for patient, day, lines in notes:
        subjects = [f"Patient/{patient}", f"https://a.example/Patient/{patient}/_history/2", f"urn:uuid:{patient}"]
        subjects = [{"reference": each} for each in subjects] + [{"identifier": {"system": "m", "value": patient}}]
        resources.append({"resourceType": "Patient", "id": patient, "identifier": [{"system": "m", "value": patient}]})
        for id, status, text in [(day, "current", form(lines, chance)), ("old", "superseded", DEAD)]:
            attachment = {"contentType": "text/plain", "data": base64.b64encode(text.encode()).decode()}
            if chance.random() < 0.5:
                resources.append({"resourceType": "Binary", "id": f"{patient}{id}", **attachment})
                attachment = {"url": f"Binary/{patient}{id}"}
            note = {"resourceType": "DocumentReference", "id": id, "status": status, "subject": chance.choice(subjects)}
            dates = {"date": f"2025-01-{chance.randint(10, 28)}", "context": {"period": {"start": day}}}
            resources.append(note | dates | {"content": [{"attachment": attachment}]})
    chance.shuffle(resources)
    for number in range(3):
        entries = [{"fullUrl": f"urn:uuid:{each.get('id')}", "resource": each} for each in resources[number::3]]
        (folder / f"{number}.json").write_text(json.dumps({"resourceType": "Bundle", "entry": entries}))
    return folder


@pytest.mark.parametrize("form", [as_plain, as_hl7, as_html, as_rtf])
@pytest.mark.parametrize("save", [a_row_each, with_addenda, cut_and_revised, a_file_each, fhir])
def test_every_live_word_comes_out_once_in_order_under_its_patient(save, form, tmp_path):
    for seed in range(10):
        (folder := tmp_path / str(seed)).mkdir()
        notes, right = random_notes(chance := random.Random(seed)), {}
        source = save(folder, notes, form, chance)
        for patient, _, lines in notes:
            right.setdefault("Patient/" * (save is fhir) + patient, []).append(lines)
        words = {patient: [" ".join(lines).split() for lines in own] for patient, own in right.items()}
        found = {name: [re.split("[| ]", note) for note in own] for name, own in notes_of(source).items()}
        assert found == words, seed
        collection = read_collection(source, group="patient").sort_values("id", kind="stable")
        found = collection.groupby(["group", "id"])["sentence"].agg(" ".join).str.split()
        if save is with_addenda:  # a collection reads no dates, so addenda stay in the file's order
            found, words = found.map(sorted), {name: list(map(sorted, own)) for name, own in words.items()}
        assert found.groupby("group").agg(list).to_dict() == words, seed
        assert sorted(" ".join(read_corpus(source)).split()) == sorted(word for each in found for word in each), seed


def document(id, text, **fields):
    content = [{"attachment": {"data": base64.b64encode(part.encode()).decode()}} for part in text.split("|")]
    usual = {"subject": {"reference": "Patient/1"}, "date": "2024-03-04", "content": content}
    return {"resourceType": "DocumentReference", "id": id} | usual | fields


def contained(mrn):
    return {"subject": {"reference": "#p"}, "contained": [{"id": "p", "identifier": [{"value": mrn}]}]}


STAY = {"context": {"period": {"start": "2024-03-01T08:00:00Z"}}}
REPORT = {"resourceType": "DiagnosticReport", "content": []}


@pytest.mark.parametrize(
    ("resources", "right"),
    [
        ([document("a", "Well.|Home.")], [["Well.|Home."]]),
        ([document("a", "Well."), document("a", "Well.")], [["Well."]]),
        ([document("a", "Well."), document("a", "Ill.", date="2024-03-05")], [["Well.", "Ill."]]),
        ([document("a", text, meta={"versionId": n}) for text, n in [("Ill.", "10"), ("Well.", "9")]], [["Ill."]]),
        ([document("a", "Well.", **contained("1")), document("b", "Ill.", **contained("2"))], [["Well."], ["Ill."]]),
        ([document("a", "", **REPORT, conclusion="Clear."), document("b", "No.", status="cancelled")], [["Clear."]]),
        (
            [document("a", "Later.", **STAY, date="2024-03-05"), document("b", "Earlier.", **STAY)],
            [["Earlier.", "Later."]],
        ),
    ],
)
def test_fhir_resources_that_are_alike(resources, right, tmp_path):
    (tmp_path / "notes.ndjson").write_text("\n".join(map(json.dumps, resources)))
    assert list(notes_of(tmp_path).values()) == right


def test_midnight_is_no_time_and_a_type_follows_its_sequence():
    notes = pd.DataFrame(
        [
            ("AD", 2, "2180-05-07 00:00:00", "2180-05-08 10:00:00", "Third."),
            ("AD", 1, "2180-05-07 00:00:00", "2180-05-09 10:00:00", "Second."),
            ("RR", 9, "2180-05-07 21:00:00", "2180-05-10 10:00:00", "First."),
        ],
        columns=["note_type", "note_seq", "charttime", "storetime", "text"],
    )
    assert notes_of(notes.assign(subject_id=1)) == {"1": ["First.", "Second.", "Third."]}


@pytest.mark.parametrize(
    ("name", "cause"), [("P1_2024-03-04.txt", "its patient is unclear"), ("P1/monday.txt", "its name has no date")]
)
def test_a_folder_that_does_not_say_whose_or_when(name, cause, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("Well.")
    with pytest.raises(InputError, match=f"{name}: {cause}"):
        notes_of(tmp_path)


def test_every_call_is_told_once(tmp_path):
    (tmp_path / "pairs.csv").write_bytes("Ward 4\n\nsentence1,sentence2\n50 µg,5 µg\n".encode("cp1252"))
    file = File(tmp_path / "pairs.csv")
    with warnings.catch_warnings(record=True, action="default") as heard:
        for calls in (1, 2):
            read_pairs(file)
            assert len(heard) == 2 * calls  # of the encoding, and of the title


def test_stray_quotes_do_not_swallow_rows(tmp_path):
    (file := tmp_path / "pairs.csv").write_text('s1,s2,label\n"Secret,Dry.,4\nA nail of 2",Wet.,1\nRed.,Pale.,0\n')
    with pytest.raises(InputError, match="line 2: a sentence seems to hold other rows"):
        read_pairs(file)
    file.write_text('s1,s2,label\n"Na,140\nK,4",Wet.,1\n')
    assert read_pairs(file)["sentence1"].tolist() == ["Na,140\nK,4"]


EXPECTED = json.loads((RECORDS / "expected.json").read_text())


@pytest.fixture(scope="module")
def comparer():
    from eara_nb.meaning._compare import Comparer

    return Comparer()


@pytest.mark.slow
@pytest.mark.parametrize("case", EXPECTED)
def test_what_was_read_gets_the_right_status(case, comparer):
    found = track_changes(RECORDS / case, comparer=comparer, verbose=False)
    for right in EXPECTED[case]:
        rows = found[(found["id"] == right["id"]) & found["sentence"].str.contains(right["contains"], regex=False)]
        assert set(rows["status"] if len(rows) else ["absent"]) <= set(right["status"]), right
