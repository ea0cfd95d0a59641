"What quotes the user's text is no more open than that text, and a stop or a failure leaves none of it lying about."

import errno
import os
import signal
import stat
import struct
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from test_record_page import Spelling

from eara_nb import InputError, RecordPage, build_index, load_model, track_changes
from eara_nb.data._files import atomic_file, atomic_folder
from eara_nb.data._output import outputs, table_output
from eara_nb.data._tables import read_table
from eara_nb.data._work import working_in
from eara_nb.tools._cli import main
from eara_nb.tools._reproduce import _executor

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has neither modes nor these signals")
MODEL = Path(__file__).parent / "stored/model-1-twin"
TABLE = pd.DataFrame({"text": ["Give 50 µg."]})
NOTES = """patient,date,text,sentence1,sentence2,label
p,2024-03-04,Give 50 µg daily.,No fever.,Afebrile.,5
p,2024-03-05,Give 75 µg daily.,No fever.,Dry cough.,1
p,2024-03-06,The knee is swollen.,A rash.,Red skin.,3
"""
CHANGES = "changes notes.csv --out a.csv --note-totals b.xlsx --report c.html"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    usual = os.umask(0o022)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("eara_nb.meaning._compare.Comparer", Spelling)
    made("notes.csv", 0o644, NOTES)
    yield
    os.umask(usual)


def made(name, mode, text="old"):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    path.chmod(mode)
    return path


def mode(name):
    return stat.S_IMODE(Path(name).stat().st_mode)


def names():
    return sorted(path.name for path in Path().iterdir())


def written(*sources):
    with table_output("out.csv", overwrite=True, sources=sources) as write:
        write(TABLE)
    return mode("out.csv")


@pytest.mark.parametrize(
    ("notes", "replaced", "expected"),
    [
        (0o644, None, 0o644),
        (0o666, None, 0o644),
        (0o640, None, 0o640),
        (0o600, None, 0o600),
        (0o644, 0o600, 0o600),
        (0o644, 0o664, 0o664),
        (0o644, 0o440, 0o440),
        (0o600, 0o644, 0o600),
    ],
)
def test_a_result_keeps_the_replaced_mode_less_what_its_source_denies(notes, replaced, expected):
    if replaced:
        made("out.csv", replaced)
    assert written("notes.csv", made("more.csv", notes)) == expected


def test_folders_pipes_and_memory():
    def new(source):
        Path("out.csv").unlink(missing_ok=True)
        return written(source)

    note = made("ward/note.txt", 0o644)
    assert new("ward") == new(note) == 0o644
    made("ward/bed/secret.txt", 0o600)
    assert (new("ward"), new(note)) == (0o600, 0o644)
    Path("link").symlink_to(note)
    Path("ward").chmod(0o700)
    assert new(note) == new("link") == new("-") == new(None) == 0o600
    made("out.csv", 0o640)
    assert (written(None), written("-")) == (0o640, 0o600)


def test_group_bits_stay_with_their_group(monkeypatch):
    others = {12345} if os.geteuid() == 0 else set(os.getgroups()) - {Path("notes.csv").stat().st_gid}
    if not others:
        pytest.skip("needs a second group")
    os.chown(theirs := made("theirs.csv", 0o640), -1, group := others.pop())
    assert written(theirs) == 0o600
    os.chown(made("out.csv", 0o660), -1, group)
    assert (written(theirs), Path("out.csv").stat().st_gid) == (0o660, group)

    def refused(*args):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refused)
    assert written("notes.csv") == 0o600


def test_an_access_list_is_not_taken_for_the_groups_right():
    # The owner and one named user may read, and the group may not. The mode then shows 640.
    entries = [(0x01, 6, -1), (0x02, 4, os.getuid()), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    packed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(listed := made("listed.csv", 0o600), "system.posix_acl_access", packed)
    except (AttributeError, OSError):
        pytest.skip("needs Linux's access control lists")
    assert (mode(listed), written(listed)) == (0o640, 0o600)
    listed.replace("out.csv")
    assert written("notes.csv") == 0o600


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "line",
    [
        "changes notes.csv --out",
        "changes notes.csv --report",
        "compare notes.csv --out",
        "predict {model} notes.csv --out",
        "evaluate {model} notes.csv --report",
        "match {model} notes.csv --column text --out",
        "verify notes.csv notes.csv --claim-column text --model {classes} --retriever {toy} --out",
    ],
)
def test_each_command_follows_its_input(line, toy, monkeypatch):
    monkeypatch.setattr("eara_nb.study._baselines.check_up_beside_backbone", lambda model: None)
    monkeypatch.setattr("eara_nb.tools._report.report_page", lambda *args: "No fever.")
    words = [word.format(model=MODEL, classes=MODEL.with_name("model-1-classes"), toy=toy) for word in line.split()]
    for notes in (0o640, 0o600):
        Path("notes.csv").chmod(notes)
        assert main([*words, "out", "--overwrite", *["--json"] * line.startswith("evaluate")]) == 0
        assert mode("out") == notes


def test_an_index_follows_its_notes_and_a_folder_keeps_its_mode(toy):
    def modes(folder):
        return mode(folder), *{mode(file) for file in Path(folder).iterdir()}

    Path("notes.csv").chmod(0o640)
    build_index("notes.csv", toy, out="index", verbose=False).save("copy")
    build_index(["No fever."], toy, verbose=False).save("memory")
    assert modes("index") == modes("copy") == (0o750, 0o640) and modes("memory") == (0o700, 0o600)
    Path("model").mkdir(0o700)
    for name in ("model", "new"):
        load_model(MODEL).save(name)
    assert (modes("model"), modes("new")) == ((0o700, 0o600), (0o755, 0o644))


def test_pages_that_python_saves_are_private():
    RecordPage(track_changes("notes.csv", comparer=Spelling())).save("record.html")
    load_model(MODEL).explain("No fever.", "Afebrile.").save("pair.html")
    assert mode("record.html") == mode("pair.html") == 0o600


def test_drafts_and_work_are_private_while_they_are_written():
    with atomic_file("a", sources=()) as file, atomic_folder("b") as folder, working_in("c") as work:
        assert [mode(each) for each in (file, file.parent, folder.parent, work.folder)] == [0o600, 0o700, 0o700, 0o700]


JOB = """
import signal, sys
import pandas as pd
from eara_nb.data._files import atomic_file
from eara_nb.data._output import outputs
signal.signal(signal.SIGHUP, signal.SIG_IGN if "nohup" in sys.argv else signal.SIG_DFL)
with outputs(False, []) as results, atomic_file("page.html") as draft:
    for name in ("a.xlsx", "b.csv", "c.parquet"):
        results.table(name)(pd.DataFrame({"text": ["No fever."] * 2000}))
    draft.write_text("No fever.")
    print(flush=True)
    sys.stdin.read()
"""


def writing(*words):
    "A process that is halfway through three tables and a page. Its temporary folder is ours too."
    command, places = [sys.executable, "-c", JOB, *words], {"TMPDIR": str(Path.cwd())}
    job = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | places)
    assert job.stdout.readline()
    return job


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_stopped_run_leaves_nothing(name):
    with writing() as job:
        job.send_signal(number := getattr(signal, name))
        assert job.wait() == -number
    assert names() == ["notes.csv"]


def test_a_killed_run_leaves_no_table_and_the_next_clears_its_page():
    with writing() as job:
        job.kill()
    assert [name[:11] for name in names()] == [".page.html.", "notes.csv"]
    assert main(["changes", "notes.csv", "--report", "page.html"]) == 0 and names() == ["notes.csv", "page.html"]


def test_a_live_run_outlasts_a_rival_and_under_nohup_a_hangup():
    with writing("nohup") as job:
        job.send_signal(signal.SIGHUP)
        # The rival opens its results, and so clears dead drafts, before its --template is refused.
        assert main(["changes", "notes.csv", "--report", "page.html", "--out", "b.csv", "--template", "1"]) == 1
    assert job.returncode == 0 and Path("page.html").read_text() == "No fever." and len(read_table("b.csv")) == 2000


def test_a_command_tidies_up_before_sigterm_ends_it():
    job = f"""
import signal
from eara_nb.meaning import _track_changes
from eara_nb.tools._cli import main
_track_changes.open_records = lambda *args: signal.raise_signal(signal.SIGTERM)
main({CHANGES.split()})"""
    assert subprocess.run([sys.executable, "-c", job]).returncode == -signal.SIGTERM and names() == ["notes.csv"]


def test_a_stopped_study_takes_its_workers_with_it():
    with pytest.raises(KeyboardInterrupt), _executor(scheduler=None, workers=2) as pool:
        run = pool.submit(time.sleep, 30)
        raise KeyboardInterrupt
    assert isinstance(run.exception(), BrokenExecutor)


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "xlsx", "parquet"])
def test_with_no_room_for_one_result_none_is_committed(kind):
    import resource

    large = pd.DataFrame({"text": [os.urandom(50).hex() for _ in range(2000)]})
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="Make room"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, usual[1]))
            with outputs(False, []) as results:
                for name, table in (("a.csv", TABLE), (f"b.{kind}", large), ("c.csv", TABLE)):
                    results.table(name)(table)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert names() == ["notes.csv"]


@pytest.mark.parametrize("held", ["a.csv", "b.xlsx", "c.html"])
def test_a_file_that_cannot_be_replaced_changes_none_and_costs_nothing(held, monkeypatch, capsys):
    def as_on_windows(replace, *paths):
        if held in [Path(path).name for path in paths]:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(*paths)

    old = [made(name, 0o600) for name in {"a.csv", held}]
    monkeypatch.setattr(os, "replace", partial(as_on_windows, os.replace))
    assert main([*CHANGES.split(), "--overwrite"]) == 1
    assert sorted(Path().glob("?.*[vxl]")) == sorted(old) and {path.read_text() for path in old} == {"old"}
    kept, said = sorted(Path.cwd().glob("kept-*")), capsys.readouterr().err
    assert len(kept) == 3 and all(str(path) in said for path in kept) and mode(kept[0]) == 0o600
    assert [len(read_table(path)) for path in kept[:2]] == [4, 3] and "</html>" in kept[2].read_text("utf-8")


def test_a_name_that_was_taken_meanwhile_costs_neither_result():
    with pytest.raises(InputError, match=r"already in use.*kept in"), table_output("out.csv") as write:
        write(TABLE)
        made("out.csv", 0o644, "theirs")
    assert Path("out.csv").read_text() == "theirs" and len(read_table(next(Path().glob("kept-*")))) == 1


def test_only_a_sheet_for_people_has_the_mark_that_excel_needs():
    match = ["match", str(MODEL), "notes.csv", "--column", "text", "--out"]
    assert main([*match, "sheet.csv", "--to-label", "3"]) == main([*match, "matches.csv"]) == 0
    assert [Path(name).read_text("utf-8").find("\ufeff") for name in ("sheet.csv", "matches.csv")] == [0, -1]
    assert "Give 50 µg daily." in read_table("sheet.csv")[["sentence1", "sentence2"]].to_numpy()
