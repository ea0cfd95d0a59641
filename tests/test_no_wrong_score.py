"""An answer is made from the whole pair, or there is none."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy.stats import pearsonr

from eara_nb import InputError, PromptModel, SimilarityModel, cross_validate, few_shot, load_dataset, load_model, match
from eara_nb.engine._embeddings import choose_device
from eara_nb.engine._toys import declare, toy_checkpoint
from eara_nb.models._bi_encoder import features_of
from eara_nb.models._estimators import result_of
from eara_nb.tools._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*pairs were cut", "ignore:.*are unreadable", "ignore:.*is untrained")

STORED = Path(__file__).parent / "stored"
COURSE = "Stop smoking. Continue aspirin. " + "The patient walked in the hall and slept well. " * 40
LONG = COURSE + "Continue warfarin.", COURSE + "Stop warfarin; he has a large bleed."
THAI = "ผู้ป่วยมีไข้", "เข่าบวม"
TICKS = "✓ Do not resuscitate the patient.", "✗ Do not resuscitate the patient."
PLAIN = [("No fever.", "Afebrile."), ("Take aspirin.", "Knee pain."), ("Dry cough.", "A cough."), ("Pain.", "No pain.")]


def table(pairs, **columns):
    return pd.DataFrame(pairs, columns=["sentence1", "sentence2"]).assign(**columns)


def test_the_end_of_a_long_text_counts():
    model = load_model(STORED / "model-2-twin")
    endings = ["Continue warfarin today.", "Stop warfarin; he has a large bleed."]
    near, far = model.predict([(LONG[0], COURSE + ending) for ending in endings])
    assert far < near and not model.truncated([LONG]).any()
    why = model.explain(*LONG)
    assert why.clashes == ["opposite"] and "bleed" in {link.word2 for link in why.links} and not why.truncated
    assert match(model, LONG, whole=True).pairs["score"].tolist() == pytest.approx([far] * 2, abs=1e-4)


@pytest.mark.parametrize("prefix", ["", "pain "])
def test_windows_are_encoded_as_transformers_would_encode_each(tmp_path, prefix):
    folder = declare(toy_checkpoint(tmp_path), ["cls" if prefix else "mean"], prefix=prefix)
    halves = "no fever " * 4, "the patient " * 4
    model = SimilarityModel(backbone=folder, paraphrases=False, settings={"max_length": 10 + bool(prefix)})
    result = result_of(model)
    ours = features_of(result.networks[0], result.reader.pairs([("".join(halves), "fever")]))[0, 0]

    tokenizer, theirs = (kind.from_pretrained(folder) for kind in (transformers.AutoTokenizer, transformers.AutoModel))
    a, b, other = (theirs(**tokenizer(prefix + text, return_tensors="pt"))[0][0] for text in (*halves, "fever"))
    if prefix:
        whole, other = a[0] / a[0].norm() + b[0] / b[0].norm(), other[0]
    else:
        whole, other = torch.cat([a, b]).mean(0), other.mean(0)
    assert ours == pytest.approx(torch.cosine_similarity(whole, other, dim=0).item(), abs=1e-5)


def test_a_long_pair_scores_the_same_in_any_company(monkeypatch):
    model, pairs = load_model(STORED / "model-2-twin"), [*PLAIN, LONG, (LONG[1], "A bleed.")]
    alone = [model.predict([pair])[0] for pair in pairs]
    assert model.predict(pairs) == pytest.approx(alone, abs=1e-4)
    monkeypatch.setattr("eara_nb.models._bi_encoder._PIECES_AT_ONCE", 100)
    assert model.predict(pairs) == pytest.approx(alone, abs=1e-4)


def test_labels_teach_what_stands_at_the_end_of_long_texts(toy):
    start = "the patient has no fever " * 4
    pairs = table([(f"{start}aspirin {i}", start + ["aspirin", "knee"][i % 2]) for i in range(16)], label=[5, 0] * 8)
    model = SimilarityModel(backbone=toy, retrieval=False, settings={"max_length": 12, "epochs": 1}, verbose=False)
    scores = model.fit(pairs).predict(pairs)
    assert scores[::2].min() > scores[1::2].max()


@pytest.mark.parametrize(
    ("name", "unread"),
    [
        ("2-twin", [(COURSE * 12, "Pain."), THAI, TICKS]),
        ("1-cross", [LONG, THAI, TICKS]),
        ("1-scores", [LONG, THAI, TICKS]),
        ("2-classes", [LONG]),
        ("2-frozen", [LONG]),
    ],
)
def test_a_pair_that_is_not_read_whole_gets_no_answer(name, unread):
    model = load_model(STORED / f"model-{name}")
    pairs, missing = [PLAIN[0], *unread], [False] + [True] * len(unread)
    answers = model.predict(pairs)
    assert pd.isna(answers).tolist() == missing == (model.truncated(pairs) | model.unreadable(pairs)).tolist()
    assert answers[:1].tolist() == pytest.approx(model.predict(PLAIN[:1]).tolist(), abs=1e-4)
    numbers = model.predict_proba(pairs) if hasattr(model, "classes_") else model.predict_interval(pairs)
    assert np.isnan(numbers).all(1).tolist() == missing
    for pair in unread:
        why = model.explain(*pair)
        assert pd.isna(why.prediction) and why.interval is None and why.probabilities is None
        assert repr(why).startswith("No answer") and "No answer" in why.to_html() and "nan" not in why.to_html()


def test_evaluation_counts_what_it_leaves_out():
    model, pairs = load_model(STORED / "model-1-cross"), table([LONG, *PLAIN, THAI], label=[5, 4, 0, 3, 1, 0])
    report = model.evaluate(pairs)
    assert (report["n"], report["unanswered"], report["baselines"]["spelling cosine"]["n"]) == (4, 2, 4)
    assert report["pearson"] == pytest.approx(pearsonr([4, 0, 3, 1], model.predict(PLAIN))[0], abs=1e-4)
    with pytest.raises(InputError, match="row 1 gets no answer"):
        model.score(pairs)
    with pytest.raises(InputError, match="no pair gets an answer"):
        model.evaluate(pairs.iloc[[0, 5]])


@pytest.mark.parametrize(("kind", "labels"), [("twin", [5, 4, 0, 3, 1]), ("classes", ["neutral", "entailment"] * 3)])
def test_a_report_counts_what_it_leaves_out(tmp_path, capsys, kind, labels):
    table([("zebra " * 5000, "Pain."), *PLAIN], label=labels[:5]).to_csv(file := tmp_path / "pairs.csv", index=False)
    assert main(["evaluate", str(STORED / f"model-2-{kind}"), str(file), "--report", str(tmp_path / "a.html")]) == 0
    page = (tmp_path / "a.html").read_text()
    assert "1 more got no answer" in capsys.readouterr().out
    assert "Evaluation on 4 pairs" in page and "1 more were too long" in page and "zebra" not in page


@pytest.mark.parametrize("name", ["sample", "sample-nli"])
def test_cross_validation_and_few_shot_count_what_they_leave_out(toy, name):
    pairs = load_dataset(name).head(24)
    pairs.loc[3, ["sentence1", "sentence2"]] = LONG
    model = PromptModel(backbone=toy, recipe="tuned", settings={"epochs": 0, "max_length": 400}, verbose=False)
    found = cross_validate(model, pairs, folds=2)
    predicted, metrics = pd.Series(found.record["predictions"]["arms"]["model"]), found.cell("", "model")["metrics"]
    assert predicted.isna().tolist() == [i == 3 for i in range(24)] and "1 pairs got no answer" in found.verdict()
    gold, predicted = pairs["label"].drop(3), predicted.dropna()
    if name == "sample":
        assert metrics["mae"]["value"] == pytest.approx((gold - predicted).abs().mean(), abs=5e-5)  # kept to 4 places
    else:
        assert metrics["accuracy"]["value"] == pytest.approx((gold == predicted).mean(), abs=5e-5)
    drawn = few_shot(model, load_dataset(name).tail(40), pairs.head(8), k=12, seeds=1)
    assert drawn.record["data"]["unanswered"] == 1 and {cell["n"] for cell in drawn.cells} == {7}
    assert "1 pairs got no answer" in drawn.verdict()


@pytest.mark.parametrize("kind", ["cross", "classes"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_a_scored_file_has_an_empty_cell(tmp_path, kind, suffix):
    table([LONG, *PLAIN]).to_csv(file := tmp_path / "pairs.csv", index=False)
    out = tmp_path / f"scored.{suffix}"
    assert main(["predict", str(STORED / f"model-2-{kind}"), str(file), "--out", str(out), "--details"]) == 0
    if suffix == "csv":
        cells = [row["prediction"] or None for row in csv.DictReader(io.StringIO(out.read_text("utf-8-sig")))]
    elif suffix == "jsonl":
        cells = [json.loads(line, parse_constant=str)["prediction"] for line in out.read_text().splitlines()]
    else:
        cells = (pd.read_parquet if suffix == "parquet" else pd.read_excel)(out)["prediction"]
    assert pd.isna(pd.Series(cells)).tolist() == [True, False, False, False, False]


def test_match_marks_what_it_could_not_score():
    sentences = [*THAI, "No fever.", "Afebrile."]
    with pytest.warns(UserWarning, match="2 sentences are in pairs that are too long or unreadable"):
        found = match(load_model(STORED / "model-2-twin"), sentences, whole=True)
    rows = found.pairs[["sentence1", "sentence2", "incomplete"]].fillna("").to_numpy().tolist()
    assert rows == [[THAI[0], "", True], [THAI[1], "", True], [*sentences[2:], False], [*sentences[:1:-1], False]]
    assert found.pairs["score"].isna().tolist() == [True, True, False, False]
    assert set(found.to_label(1).iloc[0, :2]) == set(sentences[2:])
    with pytest.warns(UserWarning, match="marked incomplete"):
        found = match(load_model(STORED / "model-1-cross"), [*LONG, COURSE], whole=True, threshold=0.1)
    assert found.clusters.empty and found.pairs["incomplete"].tolist() == [True] * 3


def test_coded_classes_are_asked_about(toy, tmp_path, capsys, no_training):
    pairs = load_dataset("sample").head(12).assign(label=[0, 1, 2] * 4)
    with pytest.raises(InputError, match=r"may be scores or classes.*scale=\[0,2\]"):
        PromptModel(backbone=toy).fit(pairs)
    pairs.to_csv(file := tmp_path / "pairs.csv", index=False)
    train = ["train", str(file), "--out", str(tmp_path / "model"), "--backbone", toy, "--set", "epochs=0"]
    assert main(train) == 1 and "may be scores or classes" in capsys.readouterr().err
    assert main([*train, "--set", "scale=[0,2]"]) == 0


@pytest.fixture
def gpu(monkeypatch):
    "A reported GPU, on which every operation raises the errors that are put in the list."
    errors, ones = [], torch.ones

    def on_gpu(*size, device=None, **options):
        if str(device).startswith("cuda") and errors:
            raise errors[0]
        return ones(*size, **options)

    monkeypatch.setattr(torch, "ones", on_gpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return errors


def test_a_gpu_without_kernels_gives_way_to_the_cpu(gpu):
    assert choose_device().type == "cuda"
    expected = load_model(STORED / "model-2-twin", "cpu").predict(PLAIN)
    gpu.append(RuntimeError("CUDA error: no kernel image is available for execution on the device\nAdvice."))
    with pytest.warns(UserWarning, match=r"no kernel image .* device\), so the CPU is used"):
        assert np.array_equal(load_model(STORED / "model-2-twin").predict(PLAIN), expected)
    with pytest.raises(InputError, match="cannot use cuda"):
        choose_device("cuda")
