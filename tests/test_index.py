"Indexes on disk: built, broken, killed and opened again, on toy backbones and invented notes."

import json
import shutil
import signal
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mishaps import SEEDS, finish, kill, needs_fork, start

from eara_nb import InputError, SimilarityModel, build_index, load_dataset, read_corpus
from eara_nb.data._versioned import file_hash, hash_files, value_hash
from eara_nb.data._work import unfinished, working_in
from eara_nb.eara._retriever import top_k
from eara_nb.engine import _index
from eara_nb.engine._backbones import _read, load_backbone
from eara_nb.engine._embeddings import embed
from eara_nb.engine._index import MemoryIndex, load_index, neighbours_in, ready_index
from eara_nb.engine._shards import INDEX_VERSION, _Contents, cut, nearest_in_shards, shard_file
from eara_nb.engine._toys import declare
from eara_nb.study._runner import made_from
from eara_nb.tools._cli import main

SEEDED = settings(derandomize=True, deadline=None, max_examples=30)
NOTES = [f"Take {dose} mg of aspirin daily. The patient has no fever." for dose in range(399)]
STORED = Path(__file__).parent / "stored"


def command(home, toy, out, *more):
    words = ["index", home / "notes.csv", "--out", out, "--backbone", toy, "--shard-size", 10, "--quiet", *more]
    return list(map(str, words))


def sentences_of(folder):
    return [sentence for sentences, _ in load_index(folder).shards() for sentence in sentences]


@pytest.fixture(scope="module")
def home(tmp_path_factory, toy):
    "A folder with notes, and an index of them that was built at a stretch."
    home = tmp_path_factory.mktemp("index")
    pd.DataFrame({"text": NOTES}).to_csv(home / "notes.csv", index=False)
    assert main(command(home, toy, home / "whole")) == 0
    return home


@pytest.fixture
def embedded(monkeypatch):
    "The shards that are embedded. The third is interrupted."
    shards = []

    def embedding(backbone, sentences, *rest):
        shards.append(sentences)
        if len(shards) == 3:
            raise KeyboardInterrupt
        return embed(backbone, sentences, *rest)

    monkeypatch.setattr(_index, "embed", embedding)
    return shards


@SEEDED
@given(st.lists(st.text(st.characters()), min_size=1), st.integers(1, 5))
def test_hashes_do_not_depend_on_the_shards(sentences, size):
    contents, held = _Contents(), MemoryIndex("any", "v1", "cls", sentences, np.zeros((len(sentences), 1)))
    for shard in cut(sentences, size):
        contents.add(shard)
    assert contents.summary("v1", "cls") == {"size": len(held), "sha256": value_hash(sentences), "key": held.key}


@SEEDED
@given(st.integers(0, 999), st.integers(1, 12), st.lists(st.integers(0, 30), max_size=6))
def test_search_by_shards_equals_brute_force(seed, k, cuts):
    vectors, queries = np.split(np.random.default_rng(seed).normal(size=(33, 4)).astype(np.float32), [30])
    shards = [(rows.tolist(), vectors[rows]) for rows in np.split(np.arange(30), sorted(cuts))]
    assert nearest_in_shards(shards, queries, k) == np.argsort(-queries @ vectors.T)[:, :k].tolist()


@SEEDED
@given(st.integers(0, 999), st.integers(1, 400), st.integers(1, 12), st.sampled_from([0, 0.1, 0.99]))
def test_top_k_equals_a_full_sort_with_ties_and_gaps(seed, size, k, missing):
    random = np.random.default_rng(seed)
    scores = np.where(random.random((3, size)) < missing, np.nan, random.integers(40, size=(3, size)))
    assert np.array_equal(top_k(scores, k), np.argsort(-scores, kind="stable")[:, :k])


def test_a_folder_and_memory_give_the_same_neighbours_and_keys(home, toy):
    held, saved = build_index(NOTES, toy, verbose=False), load_index(home / "whole")
    assert sentences_of(home / "whole") == held.sentences == list(read_corpus(NOTES))
    queries, exclude = ["THE PATIENT HAS NO FEVER", "Take 7 mg."], held.sentences[100:]
    found = neighbours_in(saved, queries, 15, exclude)  # more than a shard holds
    assert found == neighbours_in(held, queries, 15, exclude)
    assert not {"The patient has no fever.", *exclude} & {*found[queries[0]], *found[queries[1]]}
    with pytest.raises(InputError, match="has 99 sentences besides"):
        neighbours_in(saved, queries, 100, exclude)
    pairs = load_dataset("sample").head(8)
    keys = [made_from(SimilarityModel(corpus, backbone=toy), pairs)["corpus"] for corpus in (held, home / "whole")]
    assert keys == [value_hash([held.sentences, held.revision, "mean"])] * 2


def test_memory_does_not_grow_with_the_corpus(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(_index, "embed", lambda _, sentences, *rest: np.ones((len(sentences), 32), np.float32))

    def peak(count):
        tracemalloc.start()
        notes = (f"Note {n} says {'x' * 4000}" for n in range(count))
        index = build_index(notes, toy, verbose=False, out=tmp_path / str(count), shard_size=50)
        neighbours_in(index, ["Note 1"], 3)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(50)  # pays for the imports
    assert peak(2000) - peak(200) < 0.1 * 1800 * 4000


def test_compressing_afterwards_equals_compressing_at_once(home, toy, tmp_path):
    assert main(command(home, toy, tmp_path / "at once", "--compress")) == 0
    assert main(["index", str(home / "whole"), "--out", str(tmp_path / "after"), "--compress"]) == 0
    assert hash_files(tmp_path / "at once") == hash_files(tmp_path / "after") != hash_files(home / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_compression_keeps_the_neighbours_of_real_embeddings(pooling, tmp_path):
    pairs = load_dataset("sample")
    exact = build_index("sample", pooling=pooling, verbose=False)
    exact.save(tmp_path / "small", compress=True)
    found = [neighbours_in(index, list(pairs["sentence1"]), 10) for index in (exact, load_index(tmp_path / "small"))]
    assert np.mean([np.isin(found[0][query], found[1][query]) for query in found[0]]) >= 0.95


def test_on_macos_faiss_stays_out_of_this_process(tmp_path, monkeypatch):
    monkeypatch.setattr("eara_nb.data._apart.sys", type("Mac", (), {"platform": "darwin"}))
    monkeypatch.setitem(sys.modules, "faiss", None)  # importing it here would now fail
    MemoryIndex("any", "v1", "mean", ["a", "b"], np.eye(2, dtype=np.float32)).save(tmp_path / "small", compress=True)
    assert load_index(tmp_path / "small").search(np.float32([[0, 1]]), 1, str.isdigit) == [["b"]]


def test_rows_sheets_and_encodings(toy, tmp_path):
    table = pd.DataFrame({"kind": ["a, b", "c", "d"], "запись": ["Нет жара.", "Кашель.", "Сыпь."]})
    table.to_csv(tmp_path / "notes.csv", index=False, encoding="cp1251")
    with pd.ExcelWriter(tmp_path / "notes.xlsx") as book:
        table[:1].to_excel(book, sheet_name="old", index=False)
        table.to_excel(book, sheet_name="new", index=False)
    common = ["--backbone", toy, "--column", "запись", "--only", "kind=a, b", "--only", "kind=d", "--quiet"]
    for kind, flags in (("csv", ["--encoding", "cp1251"]), ("xlsx", ["--sheet", "new"])):
        assert main(["index", str(tmp_path / f"notes.{kind}"), "--out", str(tmp_path / kind), *common, *flags]) == 0
        assert sentences_of(tmp_path / kind) == ["Нет жара.", "Сыпь."]


def test_a_mistake_leaves_nothing_behind(home, toy, tmp_path, capsys):
    for flags in (["--column", "report"], ["--only", "text=none"], ["--device", "tpu"], ["--backbone", home]):
        assert main(command(home, toy, tmp_path / "index", *flags)) == 1
        assert capsys.readouterr().err.count("\n") == 1 and not list(tmp_path.iterdir())
    for options in ({"compress": True}, {"scheduler": "any"}, {"out": tmp_path / "index", "shard_size": 0}):
        with pytest.raises(InputError, match=r"`out`|shard_size"):
            build_index(NOTES, toy, **options)


def edit_record(folder, **changes):
    (folder / "index.json").write_text(json.dumps(json.loads((folder / "index.json").read_text()) | changes))


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: cut_short(shard_file(folder, 7)), r"shard-000007.* damaged or missing\. Copy it again"),
        (lambda folder: shard_file(folder, 39).unlink(), r"shard-000039.* damaged or missing\. Copy it again"),
        (lambda folder: cut_short(folder / "index.json"), r"index\.json is damaged"),
        (lambda folder: (folder / "index.json").unlink(), r"index\.json is missing"),
        (partial(edit_record, pooling="cls"), r"index\.json is damaged"),
        (partial(edit_record, shards=[]), r"index\.json is damaged"),
        (partial(edit_record, version=3), "Upgrade eara_nb"),
    ],
)
def test_harm_that_shows_on_opening(harm, message, home, tmp_path):
    harm(folder := shutil.copytree(home / "whole", tmp_path / "index"))
    with pytest.raises(InputError, match=message):
        ready_index(folder)


def test_harm_that_shows_on_searching(home, tmp_path):
    folder = shutil.copytree(home / "whole", tmp_path / "index")
    for content in (
        shard_file(folder, 30).read_bytes().replace(b"daily", b"never"),
        shard_file(folder, 31).read_bytes(),
    ):
        shard_file(folder, 30).write_bytes(content)
        index = load_index(folder)  # which reads no shard
        with pytest.raises(InputError, match=r"shard-000030.* damaged or missing\. Copy it again"):
            neighbours_in(index, ["Pain."])


def test_an_index_follows_its_encoder_and_no_other(home, toy, toys, tmp_path):
    folder, moved = shutil.copytree(home / "whole", tmp_path / "index"), shutil.copytree(toy, tmp_path / "moved")
    with (moved / "config.json").open("a") as config:
        config.write("\n")  # another revision of the same model
    edit_record(folder, backbone=str(moved))
    assert neighbours_in(load_index(folder), ["Pain."]) == neighbours_in(load_index(home / "whole"), ["Pain."])
    for backbone, message in ((toys["distilbert"], "another revision"), (home, "needs the encoder that built it")):
        edit_record(folder, backbone=str(backbone))
        with pytest.raises(InputError, match=message):
            neighbours_in(load_index(folder), ["Pain."])


def test_resuming_embeds_only_what_is_missing_or_damaged(home, toy, tmp_path, embedded):
    assert main(command(home, toy, tmp_path / "index")) == 130
    with pytest.raises(InputError, match="not finished"):
        ready_index(tmp_path / "index")
    cut_short(shard_file(unfinished(tmp_path / "index") / "index", 0))
    assert main(command(home, toy, tmp_path / "index")) == 0
    shards = list(cut(read_corpus(NOTES), 10))
    assert embedded[3:] == [shards[0], *shards[2:]]
    assert hash_files(tmp_path / "index") == hash_files(home / "whole") and not unfinished(tmp_path / "index").exists()


def test_changes_are_noticed_and_cost_no_work(home, toy, toys, tmp_path, embedded, capsys):
    out, notes = tmp_path / "index", shutil.copy(home / "notes.csv", tmp_path)
    assert main(command(tmp_path, toy, out)) == 130
    before = hash_files(unfinished(out) / "index")
    for flags, what in (
        (["--backbone", toys["mpnet"]], "backbone"),
        (["--pooling", "cls"], "pooling"),
        (["--compress"], "compression"),
        (["--shard-size", 20], "shard size"),
        (["--only", f"text={NOTES[5]}"], "notes"),
    ):
        assert main(command(tmp_path, toy, out, *flags)) == 1
        assert f"differs in its {what}. Repeat that run" in capsys.readouterr().err
    with Path(notes).open("a") as file:
        file.write("One more note.\n")
    assert main(command(tmp_path, toy, out)) == 1 and "differs in its notes" in capsys.readouterr().err
    assert hash_files(unfinished(out) / "index") == before and main(command(home, toy, out)) == 0


def test_no_index_mixes_vectors_from_before_and_after_its_backbone_declared_its_steps(toy, tmp_path, embedded):
    folder, notes = shutil.copytree(toy, tmp_path / "model"), ["pain " * 90 + "fever", "Cough.", "A rash."]
    bare, options = load_backbone(folder), {"out": tmp_path / "index", "shard_size": 1, "verbose": False}
    with pytest.raises(KeyboardInterrupt):
        build_index(notes, folder, **options)
    declare(folder, ["mean"])
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 16}')
    _read.cache_clear()
    assert load_backbone(folder).limit == 16 and load_backbone(folder).revision == bare.revision
    with pytest.raises(InputError, match="differs in its pooling"):
        build_index(notes, folder, **options)

    shutil.rmtree(folder)
    shutil.copytree(toy, folder)
    _read.cache_clear()
    vectors = np.vstack([part for _, part in build_index(notes, folder, **options).shards()])
    assert embedded[3:] == [["A rash."]] and np.allclose(vectors, embed(bare, notes), atol=1e-5)


@pytest.fixture(scope="module")
def seconds(home, toy):
    return finish(main, command(home, toy, home / "timed"))


@needs_fork
@pytest.mark.parametrize("seed", SEEDS)
def test_killed_and_resumed_equals_unbroken(seed, home, toy, seconds, tmp_path):
    out = tmp_path / "index"
    for moment in (seed, seed + 100):  # the second kill lands in the resuming
        if not out.exists():
            kill(moment, seconds, main, command(home, toy, out))
    if not out.exists():
        with pytest.raises(InputError):
            load_index(unfinished(out))
        assert main(command(home, toy, out)) == 0 and not unfinished(out).exists()
    assert hash_files(out) == hash_files(home / "whole")


@needs_fork
def test_two_commands_on_one_folder(home, toy, tmp_path, capsys):
    out = tmp_path / "index"
    with working_in(unfinished(out)):
        assert main(command(home, toy, out)) == 1 and "Another command is at work" in capsys.readouterr().err
    rivals = [start(main, command(home, toy, out)) for _ in range(2)]
    for rival in rivals:
        rival.join()
    assert sorted(rival.exitcode for rival in rivals) == [0, 1] and hash_files(out) == hash_files(home / "whole")


@needs_fork
def test_a_full_disk_costs_one_shard(home, toy, tmp_path, capsys):
    import resource

    out, limits = tmp_path / "index", resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so a write past the limit fails, as on a full disk
    room = shard_file(home / "whole", 0).stat().st_size  # later doses have more digits
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = main(command(home, toy, out))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "Make room" in capsys.readouterr().err and not out.exists()
    assert hash_files(unfinished(out) / "index") == {shard_file(out, 0).name: file_hash(shard_file(home / "whole", 0))}
    assert main(command(home, toy, out)) == 0 and hash_files(out) == hash_files(home / "whole")


@pytest.mark.parametrize("name", ["index-1", "index-1-compressed", "index-2"])
def test_stored_indexes_open_and_answer(name):
    "These folders were written once, by the format version in their names. Never write them again."
    index, sentences = ready_index(STORED / name), sentences_of(STORED / name)
    assert (len(index), index.sha256, sentences[-1]) == (5, value_hash(sentences), "Fever of 39 °C overnight.")
    stored = np.vstack([vectors for _, vectors in index.shards()])
    assert np.allclose(stored, embed(load_backbone(index.backbone), sentences), atol=1e-3)
    found = neighbours_in(index, ["His knee hurts.", "He had a high temperature."])
    assert list(found.values()) == [["The left knee is swollen."], ["Fever of 39 °C overnight."]]


@pytest.mark.parametrize("name", ["index-1", "index-2"])
def test_a_copy_of_a_stored_index_is_written_in_the_newest_version(name, tmp_path):
    (stored := load_index(STORED / name)).save(tmp_path / "copy")
    assert json.loads((tmp_path / "copy/index.json").read_text())["version"] == INDEX_VERSION
    copy = load_index(tmp_path / "copy")
    assert (copy.key, copy.declared, sentences_of(copy.folder)) == (
        stored.key,
        stored.declared,
        sentences_of(stored.folder),
    )
