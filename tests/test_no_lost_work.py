"Kills, full disks and rival commands: what was there before still opens, and nothing half-written is taken for whole."

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from mishaps import SEEDS, finish, kill, needs_fork, start
from sklearn.base import clone
from stand_ins import standing_in

from eara_nb import InputError, PromptModel, SimilarityModel, cross_validate, few_shot, load_dataset, load_model
from eara_nb.data import _files
from eara_nb.data._versioned import hash_files
from eara_nb.data._work import BusyError, working_in
from eara_nb.eara import alignment_loss
from eara_nb.engine import _training
from eara_nb.study._protocols import OutOfFold
from eara_nb.study._runner import Study, plan, run_file, run_study
from eara_nb.tools._cli import main
from eara_nb.words._spans import Span

pytestmark = needs_fork
PAIRS = load_dataset("sample").head(12)
NOTES = ["Aspirin for chest pain. No fever. Insulin was stopped. The left knee is swollen."]
QUICK = {"epochs": 2, "batch_size": 3, "max_length": 512, "learning_rate": 1e-3}
METHODS = [["--recipe", "default"], ["--recipe", "paper", "--set", "folds=2"], ["--method", "prompt"]]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    PAIRS.to_csv(home / "pairs.csv", index=False)
    (home / "notes.txt").write_text(NOTES[0])
    return home


def training(home, toy, out, method=0):
    settings = [word for name, value in QUICK.items() for word in ("--set", f"{name}={value}")]
    corpus = ["--corpus", home / "notes.txt"] * (method < 2)
    words = [
        "train",
        home / "pairs.csv",
        "--backbone",
        toy,
        "--out",
        out,
        "--quiet",
        *settings,
        *METHODS[method],
        *corpus,
    ]
    return list(map(str, words))


@pytest.fixture(scope="module")
def unbroken(home, toy):
    "For each method, a model's folder and the seconds that it took."
    folders = [home / f"model-{method}" for method in range(3)]
    return [(out, finish(main, training(home, toy, out, method))) for method, out in enumerate(folders)]


@pytest.mark.parametrize("seed", SEEDS)
def test_killed_training_resumes_to_the_same_bytes(seed, home, toy, unbroken, tmp_path):
    (expected, seconds), command = unbroken[seed % 3], training(home, toy, tmp_path / "model", seed % 3)
    kill(seed, seconds, main, command)
    if not (tmp_path / "model").exists():
        finish(main, command)
        assert not (tmp_path / "model.unfinished").exists()
    assert hash_files(tmp_path / "model") == hash_files(expected)


def without_flock(patch, code):
    def flock(*args):
        raise OSError(code, os.strerror(code))

    patch.setattr("fcntl.flock", flock)
    patch.setattr(_files, "_RENEWAL_SECONDS", 0.02)
    patch.setattr(_files, "_LEASE_SECONDS", 2.0)


def hold_on_another_machine(folder, code):
    without_flock(patch := pytest.MonkeyPatch(), code)
    patch.setattr("socket.gethostname", lambda: "another-node")
    with working_in(folder) as work:
        (work.folder / "piece").touch()
        time.sleep(300)


@pytest.mark.parametrize("code", [errno.ENOSYS, pytest.param(errno.ENOLCK, marks=pytest.mark.slow)])
def test_with_no_flock_a_living_job_keeps_its_folder_and_a_killed_one_frees_it(code, tmp_path, monkeypatch):
    without_flock(monkeypatch, code)
    holder = start(hold_on_another_machine, folder := tmp_path / "work", code)
    try:
        while holder.is_alive() and not (folder / "piece").exists():
            time.sleep(0.01)
        with pytest.raises(BusyError), working_in(folder):
            pass
    finally:
        holder.kill()
        holder.join()
    assert "another-node" in (folder / ".lock.lease").read_text()
    with working_in(folder, keep=False) as work:
        assert work.pieces() == [folder / "piece"]
    assert not folder.exists()


def save_again_and_again(source, folder):
    model = load_model(source)
    for number in range(1000):
        model.save(folder / str(number))


@pytest.mark.parametrize("seed", SEEDS)
def test_killed_saving_leaves_whole_models_or_none(seed, unbroken, tmp_path):
    source = shutil.copytree(unbroken[1][0], tmp_path / "earlier")
    kill(seed, 1.0, save_again_and_again, source, tmp_path)
    for folder in tmp_path.glob("[!.]*"):
        assert hash_files(folder) == hash_files(unbroken[1][0])


def study(toy):
    model = SimilarityModel(NOTES, backbone=toy, recipe="paper", settings=QUICK | {"folds": 1}, verbose=False)
    return Study("kills", {"sample": OutOfFold(load_dataset("sample").head(18), 3)}, {"model": model})


def run(toy, folder):
    run_study(study(toy), folder, verbose=False)


def predictions(folder):
    return {file.name: json.loads(file.read_text())["test"] for file in folder.glob("runs/*.json")}


@pytest.fixture(scope="module")
def unbroken_study(home, toy):
    seconds = finish(run, toy, home / "study")
    return predictions(home / "study"), seconds


@pytest.mark.parametrize("seed", SEEDS)
def test_killed_study_resumes_to_the_same_predictions(seed, toy, unbroken_study, tmp_path):
    expected, seconds = unbroken_study
    kill(seed, seconds, run, toy, tmp_path)
    assert predictions(tmp_path).items() <= expected.items()
    finish(run, toy, tmp_path)
    assert predictions(tmp_path) == expected and len(expected) == 3


def test_two_commands_share_a_study(toy, unbroken_study, tmp_path):
    taken = run_file(tmp_path, plan(study(toy))[0])
    with working_in(f"{taken}.unfinished"):
        rivals = [start(run, toy, tmp_path) for _ in range(2)]
        assert [(each.join(), each.exitcode)[1] for each in rivals] == [0, 0]
    assert predictions(tmp_path) == {name: test for name, test in unbroken_study[0].items() if name != taken.name}


def test_of_two_trainings_into_one_folder_one_wins(home, toy, unbroken, tmp_path):
    rivals = [start(main, training(home, toy, tmp_path / "model")) for _ in range(2)]
    assert sorted((each.join(), each.exitcode)[1] for each in rivals) == [0, 1]
    assert hash_files(tmp_path / "model") == hash_files(unbroken[0][0])


@pytest.fixture
def steps(monkeypatch):
    "Counts the training steps, each of which is checkpointed, and interrupts when `left` reaches zero."
    counter, step = {"taken": 0, "left": -1}, _training._share_now

    def counted(*args):
        counter["left"] -= 1
        if counter["left"] == -1:
            raise KeyboardInterrupt
        counter["taken"] += 1
        return step(*args)

    monkeypatch.setattr(_training, "_share_now", counted)
    monkeypatch.setattr(_training, "EVERY", 0)
    monkeypatch.setattr(_training, "PATIENCE", 0)
    return counter


def first_word(text):
    return [Span(0, text.index(" "), "disease")]


def test_another_fit_is_never_resumed_over(toys, steps, tmp_path):
    def fit(pairs=PAIRS, validation=None, **changes):
        arguments = {"corpus": NOTES, "backbone": toys["bert"], "tagger": first_word, "verbose": False}
        model = SimilarityModel(**arguments | {"recipe": "paper", "settings": QUICK | {"folds": 1}} | changes)
        return model.fit(pairs, validation=validation, checkpoints=tmp_path)

    steps["left"] = 3
    with pytest.raises(KeyboardInterrupt):
        fit()
    before = hash_files(tmp_path)["network-1.safetensors"]
    for what, changes in [
        ("data", {"pairs": PAIRS.assign(label=5 - PAIRS["label"])}),
        ("data", {"validation": PAIRS.head(4)}),
        ("settings", {"seed": 1}),
        ("settings", {"settings": QUICK | {"folds": 1, "epochs": 3}}),
        ("settings", {"alignment": alignment_loss}),
        ("backbone", {"backbone": toys["distilbert"]}),
        ("word lists", {"alignment": False}),
        ("tags or paraphrases", {"tagger": lambda text: []}),
        ("retrieved sentences", {"corpus": ["A rash. A cough."]}),
    ]:
        with pytest.raises(InputError, match=f"differs in its {what}. "):
            fit(**changes)
    assert hash_files(tmp_path)["network-1.safetensors"] == before
    fit()
    assert steps["taken"] == 8
    assert not any(text.encode() in file.read_bytes() for file in tmp_path.iterdir() for text in PAIRS["sentence1"])


def interrupted(model, pairs, folder, steps):
    steps["left"] = 3
    with pytest.raises(KeyboardInterrupt):
        model.fit(pairs, checkpoints=folder)


def restate(folder, facts):
    "Put the hashes that a release wrote in the place of today's."
    record = json.loads((folder / "work.json").read_text())
    (folder / "work.json").write_text(json.dumps(record | {"facts": record["facts"] | facts}))


# The hash of the fact "settings", as f85e29c wrote it for each of these fits. Never remake one.
BEGUN_BY_F85E29C = {
    "default": (SimilarityModel, "default", {}, "0ba666fb531ae50907be8c5e037c74def2678dd3588bb92b7cf762ac9e992bbb"),
    "notes": (SimilarityModel, "notes", {}, "caee0454579eecf1dcfbab49aca582a94f8b2987104c8a318b949e225610bc88"),
    "paper": (
        SimilarityModel,
        "paper",
        {"folds": 2},
        "88260d46d24bf43f495cdd92f40f95f6c005f9076d536f02cae15e24364cc619",
    ),
    # There, this one was the default recipe with settings of training.
    "tuned": (PromptModel, "tuned", {}, "d7e26b66a4acc849d9cce44f3bec7eb17d1f19c340e836747905c15632f153b3"),
    "prompt paper": (PromptModel, "paper", {}, "2a6cf6dcecab18e00ddb41c217a93b1a9d542ed9f6198ed887213fbe05551a7f"),
}


@pytest.mark.parametrize("name", BEGUN_BY_F85E29C)
def test_checkpoints_of_the_last_release_resume(name, toy, steps, tmp_path):
    kind, recipe, changes, fact = BEGUN_BY_F85E29C[name]
    pairs, corpus = (PAIRS, [NOTES]) if kind is SimilarityModel else (load_dataset("sample-nli").head(12), [])
    model = kind(*corpus, backbone=toy, recipe=recipe, settings=QUICK | changes, verbose=False)
    interrupted(model, pairs, tmp_path, steps)
    restate(tmp_path, {"settings": fact})
    with pytest.raises(InputError, match="differs in its settings"):
        clone(model).set_params(settings=QUICK | changes | {"epochs": 3}).fit(pairs, checkpoints=tmp_path)
    model.fit(pairs, checkpoints=tmp_path)
    assert steps["taken"] == 8


# What release 0.1.0 stored and answered for these fits is in `stored/released-0.1.0.json`.
OLD_QUICK = {"epochs": 2, "learning_rate": 1e-3}
ONE_ENCODER = OLD_QUICK | {"retrieved_score": "shared"}  # how that release read the paper
VARIED = {"folds": 1, "head": "stock", "neighbours": 2, "align_to": "logits", "align_heads": [1, 3]}
VARIED |= {"align_layer": 1, "align_rows": "entities", "align_fewest": 2, "align_temperature": 0.5}
FIRST_RELEASE = {
    "similarity, default": (SimilarityModel, "bert", "sample", {"settings": {"learning_rate": 2e-4}}),
    "similarity, paper": (
        SimilarityModel,
        "bert",
        "sample",
        {"recipe": "paper", "settings": ONE_ENCODER | {"folds": 2}},
    ),
    "similarity, paper varied": (
        SimilarityModel,
        "distilbert",
        "sample",
        {"recipe": "paper", "paraphrases": True, "settings": ONE_ENCODER | VARIED},
    ),
    "prompt, default classes": (
        PromptModel,
        "roberta",
        "sample-nli",
        {"recipe": "tuned", "companion": "bert", "settings": OLD_QUICK},
    ),
    "prompt, default scores": (PromptModel, "roberta", "sample", {"alignment": True, "settings": OLD_QUICK}),
    "prompt, paper": (PromptModel, "roberta", "sample-nli", {"recipe": "paper", "settings": OLD_QUICK}),
}


@pytest.mark.filterwarnings("ignore:.*pairs were cut")
@pytest.mark.parametrize("name", FIRST_RELEASE)
def test_checkpoints_of_the_first_release_resume_to_its_answers(name, toys, steps, tmp_path):
    old = json.loads((Path(__file__).parent / "stored/released-0.1.0.json").read_text())["fits"][name]
    kind, family, data, arguments = FIRST_RELEASE[name]
    arguments = {key: toys[value] if key == "companion" else value for key, value in arguments.items()}
    pairs, new = load_dataset(data, "train").head(18), load_dataset(data, "test").head(8)
    model = kind(backbone=toys[family], seed=3, device="cpu", verbose=False, **arguments)
    interrupted(model, pairs, tmp_path, steps)
    restate(tmp_path, old["facts"])
    model.fit(pairs, checkpoints=tmp_path)
    assert sorted(file.name for file in tmp_path.glob("network-*")) == old["files"]
    if name != "similarity, default":  # whose scores rest on the rules for clashes, which have been corrected since
        # That release also answered for a pair that it cut.
        whole, answers = ~model.truncated(new), getattr(model, "predict_proba", model.predict)(new)
        expected = np.array(old["answers"])[whole]
        assert np.ptp(expected, axis=0).max() > 5e-3
        np.testing.assert_allclose(answers[whole], expected, atol=5e-4)


def test_a_default_fit_that_began_on_the_old_backbone_ends_on_it(toys, steps, tmp_path):
    old = {"backbone": "sentence-transformers/all-MiniLM-L12-v2"}
    old["settings"] = {"learning_rate": 5e-5, "tuned_layers": 6, "trial": False}
    with standing_in(tmp_path / "hub", toys):
        released, default = SimilarityModel(verbose=False, **old), SimilarityModel(verbose=False)
        interrupted(released, PAIRS, tmp_path / "work", steps)
        default.fit(PAIRS, checkpoints=tmp_path / "work")
        assert default.about_["backbone"]["name"] == old["backbone"]
        assert np.array_equal(default.predict(PAIRS), released.fit(PAIRS).predict(PAIRS))
        assert "L6" in default.fit(PAIRS, checkpoints=tmp_path / "new").about_["backbone"]["name"]


def scaled_loss(factor):
    return lambda *batch: factor * alignment_loss(*batch)


def test_checkpoints_resume_under_the_same_alignment_function_only(toy, steps, tmp_path):
    def fit(alignment, folder=tmp_path):
        model = PromptModel(backbone=toy, alignment=alignment, settings=QUICK | {"folds": 1}, verbose=False)
        return model.fit(PAIRS, checkpoints=folder).predict(PAIRS)

    steps["left"] = 3
    with pytest.raises(KeyboardInterrupt):
        fit(scaled_loss(2))
    same_value = lambda attention, *rest: 2 * alignment_loss(attention, *rest).detach() + 0 * attention.sum()  # noqa: E731
    for other in (True, scaled_loss(3), same_value):
        with pytest.raises(InputError, match="differs in its settings"):
            fit(other)
    resumed = fit(scaled_loss(2))
    assert steps["taken"] == 8 and np.array_equal(resumed, fit(scaled_loss(2), None))


@pytest.mark.slow
def test_cross_validation_and_few_shot_take_no_step_twice(toy, steps, tmp_path):
    pairs, model = (
        load_dataset("sample").head(20),
        PromptModel(backbone=toy, settings=QUICK | {"folds": 1}, verbose=False),
    )
    for job in (
        lambda folder: cross_validate(model, pairs, folds=2, checkpoints=folder),
        lambda folder: few_shot(model, pairs, k=8, seeds=1, checkpoints=folder),
    ):
        steps["taken"] = 0
        expected, total = job(None).record, steps["taken"]
        steps["left"] = total - 2
        with pytest.raises(KeyboardInterrupt):
            job(tmp_path)
        assert job(tmp_path).record == expected and steps["taken"] == 2 * total


def with_no_room(command):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (700_000, 700_000))  # room for a checkpoint, and not for the word lists
    return main(command)


def test_a_save_that_fails_costs_no_training(home, toy, unbroken, steps, tmp_path):
    command = training(home, toy, tmp_path / "model")
    (process := start(with_no_room, command)).join()
    assert process.exitcode == 1 and [path.name for path in tmp_path.iterdir()] == ["model.unfinished"]
    assert main(command) == 0 and steps["taken"] == 0
    assert np.allclose(*(load_model(each).predict(PAIRS) for each in (tmp_path / "model", unbroken[0][0])), atol=1e-4)


@pytest.mark.slow
def test_a_disk_that_is_really_full(home, toy, unbroken, tmp_path):
    "A small disk in memory, which only these commands can see, holds an earlier model and almost nothing more."
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=8m disk "$0"'
    if not shutil.which("unshare") or subprocess.run([*private, mount, tmp_path], capture_output=True).returncode:
        pytest.skip("needs unshare, to mount a small disk")
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f"""{mount} && earlier=$1 && shift && cp -r "$earlier" "$0/earlier"
        head -c 30000 /dev/zero > "$0/room"; cat /dev/zero > "$0/filler"; rm "$0/room"
        "$@"; echo "first: $?"; ls "$0"; rm "$0/filler"; "$@" && cp -r "$0" "$0-after" """
    command = [Path(sys.executable).with_name("eara"), *training(home, toy, disk / "model")]
    done = subprocess.run(
        [*private, script, disk, unbroken[0][0], *command], capture_output=True, text=True, check=True
    )
    assert done.stdout.split()[:4] == ["first:", "1", "earlier", "filler"] and "model" not in done.stdout.split()[:5]
    assert "No space left on device. Make room" in done.stderr and "Traceback" not in done.stderr
    assert hash_files(tmp_path / "disk-after/earlier") == hash_files(unbroken[0][0])
    assert load_model(tmp_path / "disk-after/model").about_["data"]["rows"] == 12


def with_the_network_off(commands):
    sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(3))
    return max(main(list(map(str, command))) for command in commands)


def test_with_local_folders_no_command_reaches_for_the_network(home, toy, tmp_path):
    pairs, notes, model, index = home / "pairs.csv", home / "notes.txt", tmp_path / "model", tmp_path / "index"
    commands = [
        ["index", notes, "--backbone", toy, "--out", index],
        [*training(home, toy, model), "--corpus", index],
        training(home, toy, tmp_path / "prompt", 2),
        ["predict", tmp_path / "prompt", pairs],
        ["evaluate", model, pairs, "--report", tmp_path / "report.html"],
        ["explain", model, "Pt is afebrile.", "No fever."],
        ["match", model, notes],
        ["export", model, "--out", tmp_path / "export", "--data", pairs],
    ]
    finish(with_the_network_off, commands)
    assert (tmp_path / "export/config.json").is_file()
