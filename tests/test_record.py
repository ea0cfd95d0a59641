"`track_changes`: its statuses, the exports that it reads, and long jobs. The comparer is a fake."

import logging
import os
import signal
import subprocess
import sys
import tracemalloc
import zlib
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
from eara_nb.data._versioned import value_hash, write_record
from eara_nb.meaning._track_changes import change_totals, plot_changes, track_changes, tracking

pytestmark = pytest.mark.filterwarnings("ignore:The corpus")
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
    found = track(notes, **options).fillna({"source_id": "-"})
    return (found["status"] + " " + found["source_id"] + " " + found["first_id"]).tolist()


@pytest.mark.parametrize(
    ("texts", "last"),
    [
        (["Has pain.", "Has pain.", "Has pain."], "copied n1 n0"),
        (["Has pain.", "Eats well.", "Has pain."], "copied n0 n0"),
        (["Has pain.", "Has pain.", "HAS pain."], "reworded n1 n0"),
        (["Has pain.", "HAS pain.", "Has pain."], "copied n0 n0"),
        (["Has pain.", "No pain.", "Has pain."], "changed n1 n0"),
        (["Has pain.", "No pain.", "Eats well.", "Has pain."], "changed n1 n0"),
        (["Has pain.", "No pain.", "HAS pain."], "changed n1 n2"),
        (["Has pain.", "No pain.", "Has pain.", "Has pain."], "copied n2 n0"),
        (["Has bad pain.", "No pain.", "Has very bad pain."], "changed n1 n2"),
        (["Left pain. Right pain.", "RIGHT pain."], "reworded n0 n0"),
        (["Left pain. Right pain.", "Right pain. Left pain."], "copied n0 n0"),
        (["Eats well.", "Has pain. Has pain."], "new - n1"),
        (["Gout:", "Gout:"], "template - n0"),
        (["Gout:", "Gout:\nPneumonia:"], "new - n1"),
        (["BP:\n120/80", "BP:\n120/80"], "copied n0 n0"),
        (["Left:\nRed.\nRight:\nPale.", "Left:\nPale.\nRight:\nRed."], "changed n0 n0"),
        (["Left:\n\nRed.\n\nRight:\n\nPale.", "Right:\n\nRED."], "changed n0 n0"),
        (["Left:\nRed.\nRight:\nPale.", "Right:\nRed.", "Right:\nRed."], "copied n1 n0"),
        (["Left:\nRed.\nRight:\nRed.", "Right:\nRed.\nLeft:\nRed."], "copied n0 n0"),
        (["Exam:\nRed.", "Examination:\nRed."], "copied n0 n0"),
        (["Left:\nRed.\nRight:\nPale.\n\nSigned.", "Left:\nRed.\n\nSigned."], "copied n0 n0"),
    ],
)
def test_the_last_sentence(texts, last):
    assert told(record(*texts)[::-1])[-1] == last


def test_a_vanished_sentence_is_the_likelier_source():
    found = track(record("Left knee pain. Right knee pain.", "Left knee pain. No knee pain."))
    assert found["source_sentence"].iloc[-1] == "Right knee pain."


def test_a_change_in_other_words_must_stand_in_its_sources_place():
    class Distant(Fake):
        def vectors(self, texts):
            kin = np.array([[text.endswith("pain.")] for text in texts]) * 0.4  # their cosine; any other is 0
            return np.hstack([np.sqrt(kin), np.eye(len(texts)) * np.sqrt(1 - kin)])

    first = "Eats. Has pain. Walks. Sleeps."
    assert told(record(first, "Eats. No pain. Sleeps."), comparer=Distant())[-2] == "changed n0 n1"
    assert told(record(first, "Eats. Walks. Sleeps. No pain."), comparer=Distant())[-1] == "new - n1"


def test_copies_need_no_comparer(tmp_path):
    notes = pd.concat([record("Has pain. Eats.", "Plan:\nEats.", "Has pain."), record("No pain.", patient="q")])
    assert track(notes, comparer=object(), work=tmp_path / "work")["status"].tolist().count("copied") == 2
    track(record("Has pain. Eats.", "Has pain. Eats. Mild pain."), comparer=(fake := Fake()))
    assert fake.asked == [("Has pain.", "Mild pain.")]


def test_a_template_hides_no_news():
    footer = "All of the questions were answered."
    others = [record(f"No pain. He fell. {footer}", patient=name) for name in "abcd"]
    notes = pd.concat([*others, record("Has pain.", f"No pain. He fell. {footer}", "No pain.")])
    assert told(notes)[-4:] == ["changed n0 n1", "new - n1", "template - n1", "template n1 n1"]
    for none in (told(notes[1:]), told(notes, template=0), told(notes, template=6)):
        assert not any("template" in each for each in none)
    assert told(notes[2:], template=3)[0] == "template - n0"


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
        assert len(track(kept)) == 5


def test_tied_notes_are_not_each_others_sources():
    notes = record("Eats.", "Has pain. Eats.", "Has pain.").assign(date=["2024-03-01", "2024-03-02", "2024-03-02"])
    assert told(notes) == told(notes[::-1]) == ["new - n0", "new - n1", "copied n0 n0", "new - n2"]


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
    assert found.equals(track(notes.sample(frac=1, random_state=seed))) and len(found) == sum(len(r[2]) for r in rows)
    last = found.iloc[-1]
    past = found[(found["group"] == last["group"]) & (found["date"] < last["date"])]
    if len(past):
        assert track(notes[notes["id"].isin(past["id"])]).equals(past.reset_index(drop=True))
    by_place = found.set_index(["id", "position"])
    for row in found.dropna(subset="source_id").itertuples():
        source = by_place.loc[row.source_id, row.source_position]
        assert (source["group"], source["sentence"]) == (row.group, row.source_sentence) and source["date"] < row.date
        assert (row.status == "copied") == (row.sentence == row.source_sentence)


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


def test_the_notes_can_be_put_together_again():
    found = track(SAMPLE)
    texts = (found["before"] + found["sentence"]).groupby(found["id"]).agg("".join)
    assert texts.to_dict() == SAMPLE.set_index("note_id")["text"].to_dict()


def test_totals_and_their_plot():
    found = track(record("Seen:\nHas pain. Eats.", "No pain. Eats. Walks. Sleeps.", patient="$x^$"))
    assert change_totals(found)[["share_new", "share_changed"]].to_numpy().tolist() == [[1, 0], [0.5, 0.25]]
    assert change_totals(found, "patient").iloc[0].tolist() == ["$x^$", 2, 6, 4, 1, 0, 1, 0, 4 / 6, 1 / 6]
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
        write_record(file, "changes", 1, {"found": [["new"]], "checksum": value_hash([["new"]])}, overwrite=True)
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
