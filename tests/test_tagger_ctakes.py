"""cTAKES XMI as ready spans. The files are invented, and their offsets are counted as Java counts."""

import gzip
import re
from xml.sax.saxutils import quoteattr

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb import InputError, SimilarityModel, Tagger, read_pairs
from eara_nb.data._corpora import read_corpus
from eara_nb.eara._matrix import PAPER_TYPES

FOUND = {
    "Denies": ("Predicate", "predicate"),
    r"chest\s+pain": ("SignSymptomMention", "symptom"),
    "knee": ("AnatomicalSiteMention", "anatomy"),
    "gout": ("DiseaseDisorderMention", "disease"),
    "aspirin": ("MedicationMention", "medication"),
    "biopsy": ("ProcedureMention", "procedure"),
    "March 3": ("DateAnnotation", "date"),
    "1/2": ("FractionAnnotation", "fraction"),
    "II": ("RomanNumeralAnnotation", "roman"),
}
OVERLAPPING = [("chest", "AnatomicalSiteMention"), ("biopsy", "Predicate"), (r"\w+", "SemanticArgument")]


def xmi(text, mentions=True):
    def units(offset):
        return len(text[:offset].encode("utf-16-le")) // 2

    patterns = [*OVERLAPPING, *((pattern, name) for pattern, (name, _) in FOUND.items())] * mentions
    elements = [
        f'<sem:{name} sofa="6" begin="{units(hit.start())}" end="{units(hit.end())}" polarity="1"/>'
        for pattern, name in patterns
        for hit in re.finditer(pattern, text)
    ]
    return (
        '<?xml version="1.0" encoding="UTF-8"?><xmi:XMI xmlns:xmi="http://www.omg.org/XMI" '
        'xmlns:cas="http:///uima/cas.ecore" xmlns:sem="http:///org/apache/ctakes/typesystem/type/textsem.ecore">'
        f'<cas:NULL xmi:id="0"/>{"".join(elements)}<cas:Sofa xmi:id="1" sofaID="UriView" sofaString="file:note.txt"/>'
        f'<cas:Sofa xmi:id="6" sofaID="_InitialView" sofaString={quoteattr(text)}/><cas:View sofa="6"/></xmi:XMI>'
    ).encode()


def expected(text):
    return sorted((*hit.span(), kind) for pattern, (_, kind) in FOUND.items() for hit in re.finditer(pattern, text))


def test_a_file_for_each_sentence(tmp_path):
    texts = ["😟 Denies chest pain; knee biopsy for gout & 1/2 aspirin <March 3>, class II.", "Nothing here."]
    (tmp_path / "1.txt.xmi").write_bytes(xmi(texts[0] + "\n"))
    (tmp_path / "2.txt.xmi.gz").write_bytes(gzip.compress(xmi(texts[1])))
    (tmp_path / "TypeSystem.xml").write_text("<typeSystemDescription/>")
    tagger = Tagger(spans=tmp_path, defaults=False)
    assert [tagger(text) for text in texts] == [expected(text) for text in texts]
    assert {span.type for span in tagger(texts[0])} == set(PAPER_TYPES)
    with pytest.raises(InputError, match="no ready spans"):
        tagger("Another sentence.")


def test_training_on_a_file_of_pairs_and_notes_that_ctakes_tagged(toy, tmp_path):
    pairs = "".join(f"Denies gout on day {day}. Well.\tTakes  aspirin {day}.\t{day % 5}\r\n" for day in range(10))
    notes = "Plan:\n1. Take aspirin for the chest pain that was brought on by the\nstairs. Knee biopsy [**2101-3-4**]."
    for name, text in [("clinicalSTS.train.txt", pairs), ("notes.txt", notes)]:
        (tmp_path / name).write_bytes(text.encode())
        (tmp_path / f"{name}.xmi").write_bytes(xmi(text))
    tagger, pairs = Tagger(spans=tmp_path, defaults=False), read_pairs(tmp_path / "clinicalSTS.train.txt")
    assert all(tagger(text) == expected(text) != [] for text in [*pairs["sentence1"], *pairs["sentence2"]])
    options = {"tagger": tagger, "corpus": tmp_path / "notes.txt", "settings": {"steps": 2}, "verbose": False}
    assert SimilarityModel(recipe="paper", backbone=toy, **options).fit(pairs).predict(pairs).shape == (10,)


words = [
    "aspirin",
    "chest  pain",
    "𝛽",
    "Denies",
    "gout.",
    "[**Name 1**]",
    "___",
    "\n",
    "\r\n- ",
    "\t",
    "1.",
    "Meds:",
    "2.",
]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.sampled_from(words), max_size=25))
def test_every_sentence_of_the_corpus_has_its_spans(tmp_path_factory, chosen):
    text = " ".join(["knee.", *chosen])
    (file := tmp_path_factory.getbasetemp() / "note.xmi").write_bytes(xmi(text))
    tagger = Tagger(spans=file, defaults=False)
    for sentence in [text, *read_corpus([text])]:
        assert tagger(sentence) == expected(sentence)


def test_output_without_mentions_is_refused(tmp_path):
    with pytest.raises(InputError, match="no cTAKES XMI files"):
        Tagger(spans=tmp_path)
    (tmp_path / "note.xmi").write_bytes(xmi("Takes aspirin.", mentions=False))
    with pytest.raises(InputError, match="no entity mentions"):
        Tagger(spans=tmp_path)
