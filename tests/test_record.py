"`track_changes`: its statuses, the exports that it reads, and long jobs. The comparer is a fake."

import cProfile
import logging
import os
import pstats
import random
import signal
import subprocess
import sys
import textwrap
import tracemalloc
import zlib
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb import InputError
from eara_nb.data._files import bundled
from eara_nb.data._markup import plain_text
from eara_nb.data._sentences import unmarked
from eara_nb.data._versioned import value_hash, write_record
from eara_nb.meaning._reading_less import change_totals, plot_changes, shorten
from eara_nb.meaning._track_changes import track_changes, tracking

pytestmark = pytest.mark.filterwarnings("ignore:The corpus")
CASES = Path(__file__).parent / "cases"
SAMPLE = pd.read_csv(bundled("sample/record.csv"))


class Fake:
    "Sentences that end in one word are related, and are the same if they differ only in case."

    def __init__(self, fingerprint="1", dies_on=None):
        self.fingerprint, self.dies_on, self.asked = fingerprint, dies_on, []

    def vectors(self, texts):
        if self.dies_on in texts:
            os.kill(os.getpid(), signal.SIGKILL)
        counts = np.zeros((len(texts), 512))
        for row, text in enumerate(texts):
            for weight, word in enumerate(text.lower().split()[::-1]):
                counts[row, zlib.crc32(word.encode()) % 512] += 1 if weight else 4
        return counts / np.linalg.norm(counts, axis=1, keepdims=True)

    def __call__(self, pairs, cosines=None):
        self.asked += pairs
        pairs = [(a.lower().split(), b.lower().split()) for a, b in pairs]
        kinds = ["same" if a == b else "changed" if a[-1] == b[-1] else "unrelated" for a, b in pairs]
        return [SimpleNamespace(relation=kind, reason=kind) for kind in kinds]


def record(*texts, patient="p"):
    days = [datetime(2024, 3, 1) + timedelta(day) for day in range(len(texts))]
    return pd.DataFrame({"patient": patient, "id": [f"n{n}" for n in range(len(texts))], "date": days, "text": texts})


def track(notes, **options):
    return track_changes(notes, **{"comparer": Fake(), "verbose": False} | options)


def told(notes, **options):
    found = track(notes, **options).fillna({"source_id": "-"}).query("status != 'removed'")
    return (found["status"] + " " + found["source_id"] + " " + found["first_id"]).tolist()


@pytest.mark.parametrize(
    ("texts", "last"),
    [
        (["Has pain.", "Has pain.", "Has pain."], "copied n1 n0"),
        (["Has pain. Eats.", "Eats.", "Eats. Has pain."], "returned n0 n0"),
        (["Has pain.", "Has pain.", "HAS pain."], "reworded n1 n0"),
        (["Has pain.", "HAS pain.", "Has pain."], "reworded n1 n0"),
        (["Has pain.", "No pain.", "Has pain."], "changed n1 n0"),
        (["Has pain.", "No pain.", "Findings: Clear.", "Has pain."], "changed n1 n0"),
        (["Has pain.", "No pain.", "HAS pain."], "changed n1 n2"),
        (["Has pain.", "No pain.", "Has pain.", "Has pain."], "copied n2 n0"),
        (["Left pain. Right pain.", "RIGHT pain."], "reworded n0 n0"),
        (["Left pain. Right pain.", "Right pain. Left pain."], "changed n0 n0"),
        (["Has pain.", "Has pain. Has pain."], "new - n0"),
        (["Gout:", "Gout:"], "template n0 n0"),
        (["Gout:", "Gout:\nPneumonia:"], "new - n1"),
        (["BP:\n120/80", "BP:\n120/80"], "copied n0 n0"),
        (["Left:\nRed.\nRight:\nPale.", "Left:\nPale.\nRight:\nRed."], "changed n0 n0"),
        (["Left:\n\nRed.\n\nRight:\n\nPale.", "Right:\n\nRED."], "changed n0 n1"),
        (["Left:\nRed.\nRight:\nRed.", "Right:\nRed.\nLeft:\nRed."], "copied n0 n0"),
        (["Exam:\nRed.", "EXAM\nRed."], "copied n0 n0"),
        (["Day 2:\nRed.", "Day 3:\nRed."], "copied n0 n0"),
        (["Drugs:\nSenna", "Held drugs:\nSenna"], "changed n0 n0"),
        (["Leg: Red. Warm.", "Leg: Warm."], "copied n0 n0"),
        (["On A. It stays.", "On A. On senna. It stays."], "changed n0 n0"),
        (
            ["Plan:\n# Gout: rest.\n# Code: Full", "Event: fell.\nCode: DNR", "Plan:\n# Gout: rest.\n# Code: Full"],
            "changed n1 n0",
        ),
        (["Drug  Day  Night\nA     1    0", "Drug  Night  Day\nA     1      0"], "changed n0 n0"),
    ],
)
def test_the_last_sentence(texts, last):
    assert told(record(*texts)[::-1])[-1] == last


def test_a_vanished_sentence_is_the_likelier_source():
    found = track(record("Left knee pain. Right knee pain.", "Left knee pain. No knee pain."))
    assert found["source_sentence"].iloc[-1] == "Right knee pain."


def test_what_is_gone_stands_where_it_stood():
    first = "Drugs:\n- Senna\n- Apixaban 5 mg\n- Iron\n\nAllergies:\n- Latex\n\nPlan:\n- Walk"
    found = track(record(first, "Drugs:\n- Senna\n- Iron\n\nPlan:\n- Walk")).query("id == 'n1'")
    assert found["sentence"].tolist() == first.replace("- ", "").replace("\n\n", "\n").splitlines()
    gone = found.query("status == 'removed'")
    assert gone[["source_position", "section"]].to_numpy().tolist() == [
        [3, "Drugs"],
        [5, "Allergies"],
        [6, "Allergies"],
    ]
    assert gone[["position", "start", "end"]].isna().all(axis=None) and set(gone["source_id"]) == {"n0"}


@pytest.mark.parametrize(
    "report",
    ["FINDINGS:\nClear lungs.\n\nIMPRESSION:\nNormal film.", "The lungs are clear.", "History: cough\nFindings: none"],
)
def test_a_report_in_between_removes_nothing(report):
    clinic = "History:\nShe coughs.\n\nMedications:\n- Senna\n- Iron\n\nImpression:\nDoing well."
    found = track(record(clinic, report, clinic.replace("- Iron\n", "")))
    assert found.query("status == 'removed'")[["id", "sentence"]].to_numpy().tolist() == [["n2", "Iron"]]
    assert set(found.query("id == 'n2'")["status"]) == {"template", "copied", "removed"}


def random_note(rng):
    "Sections as {heading: lines}. Lines repeat, within a section and across them."
    return {name: [random_line(rng) for _ in range(rng.randint(2, 6))] for name in ("Exam", "Medications", "Plan")}


def random_line(rng):
    return f"{rng.choice(['Has', 'No', 'Take'])} {rng.choice(['left', 'right', '5', '10'])} {rng.choice(WHAT)}."


def randomly_edited(note, rng):
    note = {name: list(lines) for name, lines in note.items()}
    for _ in range(rng.randint(1, 4)):
        here, there = rng.choices(list(note.values()), k=2)
        line = here.pop(rng.randrange(len(here))) if len(here) > 1 and rng.random() < 0.7 else random_line(rng)
        if rng.random() < 0.7:
            there.insert(rng.randint(0, len(there)), rng.choice([line, line, line.swapcase(), random_line(rng)]))
    return note


WHAT = ["pain", "fever", "senna", "rash"]
STYLES = {
    "list": lambda name, lines: f"{name}:\n" + "\n".join(f"- {line}" for line in lines),
    "capitals": lambda name, lines: f"{name.upper()}\n\n" + " ".join(lines),
    "inline": lambda name, lines: f"{name}: " + " ".join(lines),
    "problems": lambda name, lines: f"# {name} of the day\n" + "\n".join(f"  * {line}" for line in lines),
}


@pytest.mark.parametrize("style", STYLES)
def test_whatever_a_diff_shows_is_shown(style):
    "What is faded must stand in both notes, under one heading and in one order. All else of either must be on show."
    rng, stays = random.Random(style), {}
    for patient in map(str, range(40)):
        stays[patient] = [random_note(rng)]
        for _ in range(3):  # an edit of the note before last brings things back
            stays[patient].append(randomly_edited(rng.choice(stays[patient][-2:]), rng))
    texts = {
        name: ["\n\n".join(map(STYLES[style], note, note.values())) for note in own] for name, own in stays.items()
    }
    found = track(pd.concat([record(*own, patient=name) for name, own in texts.items()]))
    found["words"] = found["sentence"].str.replace(r"^\w+: ", "", regex=True).str.lower()
    found["was"] = found["source_sentence"].str.replace(r"^\w+: ", "", regex=True).str.lower()
    for (patient, id), rows in found[found["words"].str.endswith(".") & (found["id"] != "n0")].groupby(["group", "id"]):
        earlier, later = stays[patient][int(id[1]) - 1 : int(id[1]) + 1]
        written = rows[rows["status"] != "removed"]
        assert written["words"].tolist() == [line.lower() for lines in later.values() for line in lines]
        sections = [name for name, lines in later.items() for _ in lines]
        for name, own in written.groupby(sections):
            left = iter(map(str.lower, earlier[name]))
            assert all(words in left for words in own["words"][own["status"].isin(["copied", "template", "reworded"])])
        sources = rows["was"][~rows["status"].isin(["new", "returned"])]
        assert Counter(sources) == Counter(line.lower() for lines in earlier.values() for line in lines)
    assert set(found["status"]) == {"new", "changed", "reworded", "copied", "template", "returned", "removed"}


def test_prose_is_the_same_however_it_is_wrapped():
    notes = SAMPLE["text"][:4].str.replace("- ", "").tolist()
    notes.append(
        "Seen by Dr. Lee for Crohn Disease With Flare\nCont. metformin. On i.v. Zosyn since the fever came back."
    )
    for width in (28, 36, 50, 72):
        wrapped = ["\n".join(textwrap.fill(line, width) for line in note.splitlines()) for note in notes]
        found = track(
            pd.concat([record(*pair, patient=n) for n, pair in enumerate(zip(notes, wrapped, strict=True))]), template=0
        )
        assert set(found.query("id == 'n1'")["status"]) <= {"copied", "template"}, width


def test_the_comparer_is_asked_only_about_what_differs(tmp_path):
    notes = pd.concat([record("Has pain. Eats.", "Has pain. Eats."), record("No pain.", patient="q")])
    assert track(notes, comparer=object(), work=tmp_path / "work")["status"].tolist().count("copied") == 2
    track(record("Has pain. Eats.", "Mild pain. Eats. Walks."), comparer=(fake := Fake()))
    assert fake.asked == [("Has pain.", "Mild pain.")]


def test_work_grows_in_step_with_a_notes_length():
    def calls(size):
        first = [f"Bed {n} had visitor v{n % 97}." for n in range(size)]
        second = [text.replace("had", "lost") if n % 10 == 0 else text for n, text in enumerate(first)]
        profile = cProfile.Profile()
        profile.runcall(track, record(" ".join(first), " ".join(second)))
        return pstats.Stats(profile).total_calls

    calls(10)  # which loads the word lists
    assert calls(1600) < 4.5 * calls(400)


def test_a_template_hides_no_news():
    news = "He was transferred to the intensive care unit overnight."
    others = [record(f"No pain. {news}\nCode: Full", patient=name) for name in "abcd"]
    notes = pd.concat([*others, record("Has pain.", f"No pain. {news}", f"No pain. {news}")])
    assert told(notes)[:3] == ["template - n0", "template - n0", "new - n0"]
    assert told(notes)[-4:] == ["changed n0 n1", "new - n1", "template n1 n1", "template n1 n1"]
    for none in (told(notes[1:]), told(notes, template=0), told(notes, template=6)):
        assert not any("template" in each for each in none)


def test_a_large_export_needs_more_patients_for_a_template():
    notes = pd.DataFrame({"patient": range(501), "date": "2024-03-01", "text": ["Has gout."] * 5 + ["Seen."] * 496})
    assert track(notes)["status"].value_counts().to_dict() == {"new": 5, "template": 496}


def test_a_late_revision_is_still_the_original():
    notes = record("Has pain. Takes 5 mg.", "Has pain.", "Has pain. Takes 50 mg.").assign(id=["a", "b", "a"])
    with pytest.warns(UserWarning, match=r"1 row\(s\) are earlier revisions"):
        assert told(notes.assign(revision=[1, 1, 2])) == ["new - a", "new - a", "copied a a"]
    assert track(notes.assign(revision=[1, 1, 2]))["sentence"][1] == "Takes 50 mg."
    assert track(notes.assign(version=[10, 1, 9]))["sentence"].iloc[-1] == "Takes 5 mg."
    for kept in (notes, notes.assign(version=["9f3a", "", "c07e"]), notes.rename(columns={"id": "encounter_id"})):
        assert len(told(kept)) == 5


def test_tied_notes_are_not_each_others_sources():
    notes = record("Eats.", "Has pain. Eats.", "Has pain.").assign(date=["2024-03-01", "2024-03-02", "2024-03-02"])
    assert told(notes) == told(notes[::-1]) == ["new - n0", "new - n1", "copied n0 n0", "changed n0 n2"]


WORDINGS = [f"{how} {what}." for how in ("Has", "HAS", "No") for what in ("pain", "fever")] + ["Plan:"]
ROWS = st.tuples(st.sampled_from("pq"), st.integers(1, 5), st.lists(st.sampled_from(WORDINGS), min_size=1, max_size=3))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(ROWS, min_size=1, max_size=8), st.integers(0, 9))
def test_only_the_patients_earlier_notes_count(rows, seed):
    notes = pd.DataFrame(
        [(patient, f"n{n}", f"2024-03-0{day}", "\n".join(said)) for n, (patient, day, said) in enumerate(rows)],
        columns=["patient", "id", "date", "text"],
    )
    found = track(notes)
    assert found.equals(track(notes.sample(frac=1, random_state=seed))) and len(told(notes)) == sum(
        len(r[2]) for r in rows
    )
    last = found.iloc[-1]
    past = found[(found["group"] == last["group"]) & (found["date"] < last["date"])]
    if len(past):
        assert track(notes[notes["id"].isin(past["id"])]).equals(past.reset_index(drop=True))
    by_place = found.dropna(subset="position").set_index(["id", "position"])
    for row in found.dropna(subset="source_id").itertuples():
        source = by_place.loc[row.source_id, row.source_position]
        assert (source["group"], source["sentence"]) == (row.group, row.source_sentence) and source["date"] < row.date
        assert row.status not in ("copied", "returned", "removed") or row.sentence == row.source_sentence


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M", "%B %d, %Y %H:%M", "%Y%m%d%H%M"],
)
def test_dates_in_any_spelling(spelling):
    assert track(SAMPLE.assign(date=pd.to_datetime(SAMPLE["date"]).dt.strftime(spelling))).equals(track(SAMPLE))


@pytest.mark.parametrize("kind", ["xlsx", "parquet", "json", "csv"])
def test_moments_in_any_file(kind, tmp_path):
    notes, file = record("Has pain.", "No pain.", "Has pain.")[::-1], tmp_path / f"notes.{kind}"
    if kind == "xlsx":
        with pd.ExcelWriter(file, datetime_format="dd/mm/yy") as book:
            notes.to_excel(book, index=False)
    else:
        getattr(notes, f"to_{kind}")(file, **({"date_format": "iso"} if kind == "json" else {}))
    assert track(file).equals(track(notes))


def test_zones_decide_the_order():
    notes = record("Eats.", "Eats.").assign(date=["2024-11-03T01:10-05:00", "2024-11-03T01:50-04:00"])
    assert told(notes) == ["new - n1", "copied n1 n1"]


def test_mimic_is_read_unasked():
    three = pd.DataFrame(
        {"ROW_ID": [1, 2, 3], "SUBJECT_ID": 9, "HADM_ID": 5, "CHARTDATE": ["2151-07-17", "2151-07-17", "2151-07-16"]}
    ).assign(CHARTTIME=[None, "2151-07-17 09:00:00", None], STORETIME=None, ISERROR=None, TEXT="Seen [**2151-7-16**].")
    assert told(three) == told(three, date="charttime") == ["new - 3", "copied 3 3", "copied 2 3"]
    four = pd.DataFrame({"note_id": ["9-DS-1", "9-DS-2"], "subject_id": 9, "charttime": "2180-05-07 00:00:00"})
    four = four.assign(storetime=["2180-05-09 15:26:00", "2180-05-08 10:00:00"], text="Seen by ___.")
    assert told(four) == ["new - 9-DS-2", "copied 9-DS-2 9-DS-2"]


@pytest.mark.parametrize(
    ("cells", "options", "cause"),
    [
        ({"date": ["03/04/2024", "04/03/2024"]}, {}, "row 1: the date is ambiguous.*`day_first`"),
        ({"date": ["2024-03-01", None]}, {}, "row 2: the date is empty"),
        ({"date": ["2024-03-01", "Secret, in May"]}, {}, "row 2: the date cannot be read"),
        ({"patient": ["p", " "]}, {}, "row 2: the patient is empty"),
        ({"text": ["", " "]}, {}, "holds no sentences"),
        ({}, {"date": "day"}, "no column 'day'"),
        ({}, {"group": 3}, "group is 3"),
        ({}, {"template": 1}, "template is 1"),
        ({}, {"template": True}, "template is True"),
        ({}, {"day_first": "yes"}, "day_first is of type str"),
    ],
)
def test_bad_input_is_refused_on_entry(cells, options, cause, tmp_path):
    notes = record("Secret one.", "Secret two.").assign(**cells)
    with pytest.raises(InputError, match=cause) as error, tracking(notes, comparer=1, work=tmp_path, **options):
        pytest.fail("the block was entered")
    assert "Secret" not in str(error.value) and not any(tmp_path.glob("*"))


@pytest.mark.parametrize("case", ["ward-round", "tables", "stay"])
def test_the_offsets_cover_each_note(case):
    notes = pd.read_csv(CASES / f"{case}.csv").set_index("note_id")["text"].map(plain_text)
    for id, rows in track(CASES / f"{case}.csv").dropna(subset="position").groupby("id"):
        starts, ends = rows["start"].tolist(), rows["end"].tolist()
        for sentence, start, end in zip(rows["sentence"], starts, ends, strict=True):
            assert unmarked(notes[id][start:end]).split() == sentence.replace("|", "").split()
        between = "".join(notes[id][end:start] for end, start in zip([0, *ends], [*starts, None], strict=True))
        assert not any(map(str.isalpha, between))


def test_a_shortened_note_keeps_its_news_and_their_headings():
    first = "Exam:\nLeg: Warm. Dry.\nArm: Weak.\n\nTest  Mon\nNa    138\nK     4.1"
    first += "\n\nPlan:\n1. Gout\n   - Rest.\n2. Flu\n   - Fluids."
    second = first.replace("Dry.", "Dry. An ulcer.").replace("4.1", "5.9").replace("Rest.", "Rest.\n   - Ice.")
    short = shorten(track(record(first, second.replace("\n   - Fluids.", ""), second.replace("\n   - Fluids.", ""))))
    assert short["text"][1:].tolist() == [
        "Exam:\nLeg: An ulcer.\n\nTest | Mon\nK | 5.9\n\nPlan:\n1. Gout\n   - Ice.",
        "",
    ]
    assert short["removed"].tolist() == [0, 1, 0] and short["characters"][0] == len(first)


def test_totals_and_their_plot():
    found = track(record("Seen:\nHas pain. Eats.", "Seen:\nNo pain. Eats. Walks. Sleeps.", patient="$x^$"))
    assert change_totals(found)[["share_new", "share_changed"]].to_numpy().tolist() == [[1, 0], [0.5, 0.25]]
    assert change_totals(found, "patient").iloc[0].tolist() == ["$x^$", 2, 6, 4, 1, 0, 1, 0, 0, 0, 4 / 6, 1 / 6]
    (figure := plot_changes(found)).draw_without_rendering()
    assert [bar.get_height() for bar in figure.axes[0].patches[:4]] == [100, 50, 0, 25]


THREE = pd.concat([record(f"Has {what}.", f"No {what}.", patient=what) for what in ("ache", "cough", "pain")])


@pytest.mark.skipif(sys.platform == "win32", reason="the job is killed by a signal")
def test_a_killed_run_goes_on(tmp_path):
    job = f"from test_record import *; track(THREE, comparer=Fake(dies_on='No pain.'), work={str(tmp_path / 'work')!r})"
    (scratch := tmp_path / "scratch").mkdir()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "TMPDIR": str(scratch)}
    assert subprocess.run([sys.executable, "-c", job], env=environment).returncode == -signal.SIGKILL
    assert (tmp_path / "work/patients").stat().st_mode & 0o077 == 0 and not any(scratch.iterdir())
    assert track(THREE[::-1], comparer=(fake := Fake()), work=tmp_path / "work").equals(track(THREE))
    assert fake.asked == [("Has pain.", "No pain.")] and not (tmp_path / "work").exists()


@pytest.mark.parametrize(("what", "redone"), [("nothing", 0), ("notes", 1), ("file", 1), ("field", 1), ("comparer", 3)])
def test_stale_work_is_done_anew(what, redone, tmp_path):
    with pytest.raises(OSError), tracking(THREE, comparer=Fake(), work=tmp_path, verbose=False) as patients:
        list(patients)
        raise OSError("the output could not be written")
    if what == "file":
        file = next(tmp_path.glob("patients/*"))
        file.write_text(file.read_text().replace("changed", "reworded"))
    if what == "field":  # its checksum is right, but it holds no findings
        file = next(tmp_path.glob("patients/*"))
        write_record(file, "changes", 2, {"found": [["new"]], "checksum": value_hash([["new"]])}, overwrite=True)
    notes, fake = THREE.replace("No pain.", "HAS pain.") if what == "notes" else THREE, Fake("12"[what == "comparer"])
    assert track(notes, comparer=fake, work=tmp_path).equals(track(notes)) and len(fake.asked) == redone


def test_a_cluster_gives_the_same():
    distributed = pytest.importorskip("distributed")
    private = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **private) as cluster:
        assert track(SAMPLE, comparer=(fake := Fake()), scheduler=cluster).equals(track(SAMPLE)) and not fake.asked


@pytest.mark.slow
def test_memory_does_not_grow_with_the_patients(tmp_path):
    def peak(patients):
        texts = [" ".join(f"Took {dose} of drug{n}." for n in range(40)) for dose in (1, 1, 2)]
        notes = pd.concat([record(*texts, patient=n) for n in range(patients)]).sort_values("date")
        notes.to_csv(file := tmp_path / "notes.csv", index=False)
        tracemalloc.start()
        with tracking(file, comparer=(fake := Fake()), verbose=False) as tables:
            fake.asked = type("Forgetful", (), {"__iadd__": lambda self, pairs: self})()
            assert sum(map(len, tables)) == 120 * patients
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(160) < 1.5 * peak(20)


@pytest.mark.slow
def test_no_difference_of_a_stay_is_hidden():
    found = track_changes(CASES / "stay.csv", verbose=False)
    for id, fragment, truth in pd.read_csv(CASES / "stay-key.csv").query("truth != 'reworded'").itertuples(index=False):
        rows = found[(found["id"] == id) & found["sentence"].str.contains(fragment.removeprefix("# "), regex=False)]
        assert set(rows["status"]) & ({"removed"} if truth == "dropped" else {"new", "changed", "returned"}), fragment
    later = found[(found["id"] != "A1") & (found["status"] != "removed")]
    lengths = later["sentence"].str.len()
    assert lengths[later["status"].isin(["new", "changed", "returned"])].sum() <= 0.62 * lengths.sum()
