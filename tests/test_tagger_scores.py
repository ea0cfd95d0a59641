import pytest

from eara_nb.data._files import bundled, read_record
from eara_nb.entities._tagger import Tagger, score_tagger


def stored():
    return read_record(bundled("results/tagger.json"), "tagger_scores", 1)


def test_the_stored_figures_are_for_the_present_sources():
    assert stored()["resources"]["default"] == Tagger().resources


@pytest.mark.parametrize("name", ["default", pytest.param("mesh", marks=pytest.mark.slow)])
def test_the_stored_figures_are_reproduced(open_data, name):
    measured = [row["f1"] for row in score_tagger(Tagger(mesh=name == "mesh"), draws=1)]
    assert measured == [row["f1"] for row in stored()["scores"] if row["tagger"] == name]


def test_the_published_ontologies_are_read(open_data):
    paths = [open_data / "symptom-ontology/symp.obo", open_data / "maxo/maxo-base.obo"]
    tagger = Tagger(obo=paths, defaults=False)
    assert [span.type for span in tagger("abdominal pain after a gastrectomy")] == ["symptom", "procedure"]
