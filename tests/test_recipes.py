"What every recipe promises: it reads what it accepts, it refuses the rest, and it survives being stored."

import copy
import pickle
import re

import numpy as np
import pytest
from sklearn.base import clone

from eara_nb import Glossary, InputError, PromptModel, SimilarityModel, Tagger, load_dataset, load_model
from eara_nb.engine._toys import toy_checkpoint
from eara_nb.models._estimators import plan_of

SCORES, CLASSES = load_dataset("sample").head(12), load_dataset("sample-nli").head(12)
NOTES = ["Aspirin for chest pain. No fever. Insulin was stopped. The left knee is swollen."]
TAGGER = Tagger(terms={"pain": "symptom", "fever": "symptom", "aspirin": "medication"}, defaults=False)
GLOSSARY = Glossary({"daily": "each day"}, defaults=False)

# For each setting, a value that is no recipe's default.
COMMON = {"max_length": 400}
TUNING = COMMON | {
    "epochs": 1,
    "steps": 2,
    "batch_size": 3,
    "learning_rate": 1e-3,
    "head_learning_rate": 2e-3,
    "warmup": 0.5,
    "weight_decay": 0.1,
    "clip": 2.0,
    "tuned_layers": 1,
    "validate_every": 7,
    "dropout": 0.05,
    "scale": [-10, 10],
    "folds": 3,
    "align_weight": 0.3,
    "align_layer": 1,
    "align_heads": [1, 3],
    "align_to": "logits",
    "align_temperature": 0.5,
    "align_fewest": 1,
}
RETRIEVING = TUNING | {"neighbours": 2, "neighbours_by": "chance"}
# These have two values, and the recipes differ in which is the default.
NOT_OURS = {"explain": "all", "align_rows": "all", "align_types": "paper"}
NOT_THE_PAPERS = {"explain": "bridges", "align_rows": "entities", "align_types": "all"}
BI_ENCODER = RETRIEVING | NOT_OURS | {"pooling": "cls", "concepts": False, "clashes": False, "retrieved_weight": 0.5}
BI_ENCODER |= {"trial": False}
CROSS_ENCODERS = RETRIEVING | NOT_THE_PAPERS | {"pooling": "mean", "head": "stock", "retrieved_score": "constant"}
PROMPT = TUNING | NOT_THE_PAPERS | {"symmetric": False}
SETTINGS = {
    (SimilarityModel, "default"): BI_ENCODER,
    (SimilarityModel, "notes"): BI_ENCODER,
    (SimilarityModel, "paper"): CROSS_ENCODERS | {"symmetric": False},
    (PromptModel, "default"): COMMON | {"explain": "all"},
    (PromptModel, "tuned"): PROMPT,
    (PromptModel, "paper"): PROMPT,
}
FROZEN = PromptModel, "default"


def name_of(case):
    return f"{case[0].__name__}-{case[1]}"


each_recipe = pytest.mark.parametrize("case", SETTINGS, ids=name_of)


def pairs_for(case):
    return CLASSES if case in (FROZEN, (PromptModel, "tuned")) else SCORES


def answers(model):
    return getattr(model, "predict_proba", model.predict)(SCORES)


def recipes_named_in(error):
    return set(re.findall(r'recipe="(\w+)"', str(error.value)))


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr("eara_nb.engine._jobs.load_backbone", lambda name: pytest.fail("work began"))


@pytest.fixture(scope="module")
def inference_toy(tmp_path_factory):
    return toy_checkpoint(tmp_path_factory.mktemp("inference"), classes=["neutral", "contradiction", "entailment"])


@pytest.fixture(scope="module", params=SETTINGS, ids=name_of)
def fitted(request, toy, inference_toy):
    "A recipe, and a model that it trained with every setting changed and with the arguments that it reads."
    kind, recipe = case = request.param
    model = kind(backbone=toy, recipe=recipe, settings=SETTINGS[case], paraphrases=GLOSSARY, seed=5, verbose=False)
    if kind is SimilarityModel:
        model.set_params(corpus=NOTES, tagger=TAGGER)
    elif case == FROZEN:
        model.set_params(backbone=inference_toy, companion=toy)
    else:
        model.set_params(companion=toy, template="{sentence2}? {mask}. {sentence1}", alignment=True, tagger=TAGGER)
    return case, model.fit(pairs_for(case))


def test_each_setting_that_is_accepted_is_recorded(fitted):
    case, model = fitted
    with pytest.raises(InputError, match="no setting 'epoch'") as error:
        clone(model).set_params(settings={"epoch": 1}).fit(pairs_for(case))
    offered = str(error.value).partition("Choose from: ")[2].rstrip(".").split(", ")
    assert set(offered) == set(SETTINGS[case])
    assert model.about_["settings"] == SETTINGS[case] and model.about_["recipe"] == case[1]


@each_recipe
def test_another_recipes_setting_is_refused_with_that_recipes_name(case, no_work, tmp_path):
    kind, recipe = case
    siblings = {name: settings for (own, name), settings in SETTINGS.items() if own is kind}
    foreign = {name: value for each in siblings.values() for name, value in each.items() if name not in SETTINGS[case]}
    assert foreign or (kind is PromptModel and recipe != "default")  # those two read all that the frozen one does
    for setting, value in foreign.items():
        with pytest.raises(InputError, match=f"does not read the setting {setting}\\.") as error:
            kind(recipe=recipe, settings={setting: value}).fit(pairs_for(case), checkpoints=tmp_path / "work")
        assert recipes_named_in(error) == {name for name, settings in siblings.items() if setting in settings}
    assert not list(tmp_path.iterdir())


ARGUMENTS = {
    "corpus": NOTES,
    "retrieval": False,
    "template": "{mask}: {sentence1} {sentence2}",
    "label_words": {"contradiction": "No", "entailment": "Yes", "neutral": "maybe"},
    "head_from": "someone/masked",
    "companion": False,
    "alignment": True,
    "tagger": TAGGER,
    "paraphrases": GLOSSARY,
    "seed": 1,
    "device": "cpu",
    "fast": True,
    "verbose": False,
}
NOT_READ_WHEN_FROZEN = ["template", "head_from", "alignment"]


@pytest.mark.parametrize("argument", [*NOT_READ_WHEN_FROZEN, "validation"])
def test_an_argument_that_is_not_read_is_refused_with_a_recipe_that_reads_it(argument, no_work):
    model = PromptModel() if argument == "validation" else PromptModel(**{argument: ARGUMENTS[argument]})
    with pytest.raises(InputError, match=f"does not read the argument {argument}\\.") as error:
        model.fit(CLASSES, validation=CLASSES if argument == "validation" else None)
    assert recipes_named_in(error) == {"tuned", "paper"}


@pytest.mark.parametrize("changes", [{"settings": {"batch_size": 4}}, {"alignment": True}], ids=str)
def test_what_is_not_read_is_refused_before_fit_too(changes, no_work):
    with pytest.raises(InputError, match=r'does not read .* recipe="tuned"'):
        PromptModel(**changes).predict(CLASSES)


@each_recipe
def test_no_setting_or_argument_changes_the_recipe_or_its_backbone(case):
    (kind, recipe), pairs = case, SCORES if case[0] is SimilarityModel else CLASSES
    names = set(kind().get_params()) - {"recipe", "backbone", "settings", *NOT_READ_WHEN_FROZEN * (case == FROZEN)}
    changes = [{name: ARGUMENTS[name]} for name in names]
    changes += [{"settings": {name: value}} for name, value in SETTINGS[case].items()]
    usual = plan_of(kind(recipe=recipe), pairs)
    for change in changes:
        plan = plan_of(kind(recipe=recipe, **change), pairs)
        assert (plan.arguments.recipe, plan.backbone) == (recipe, usual.backbone), change


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["entailment", "neutral", "contradiction"], "default"),
        (["Supports", "Refutes"], "default"),
        ([0, 1], "default"),
        (["same", "different"], "tuned"),
        ([0, 2.5, 5], "tuned"),
    ],
)
def test_the_kind_of_labels_chooses_for_the_default_prompt_recipe_alone(labels, expected):
    pairs = SCORES.assign(label=labels * (len(SCORES) // len(labels)))
    for recipe, chosen in {"default": expected, "tuned": "tuned", "paper": "paper"}.items():
        assert plan_of(PromptModel(recipe=recipe), pairs).arguments.recipe == chosen


def test_a_backbone_that_does_not_know_inference_is_refused_and_not_tuned(toy, no_training):
    with pytest.raises(InputError, match='recipe="tuned"'):
        PromptModel(backbone=toy).fit(CLASSES)


def test_a_model_survives_saving_pickling_and_copying_and_can_be_trained_again(fitted, tmp_path):
    (kind, recipe), model = fitted
    model.save(tmp_path)
    loaded, expected = load_model(tmp_path), answers(model)
    assert np.ptp(expected, axis=0).min() > 1e-4
    for each in (loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model), pickle.loads(pickle.dumps(loaded))):
        assert type(each) is kind and each.about_ == model.about_ and np.array_equal(answers(each), expected)

    again = clone(loaded).set_params(verbose=False)
    # A folder holds no corpus, and a tagger only if scoring needs it.
    again.set_params(**{name: value for name, value in model.get_params().items() if name == "corpus"})
    again.set_params(tagger=loaded.tagger or model.tagger).fit(pairs_for((kind, recipe)))
    assert again.about_ == model.about_ and np.array_equal(answers(again), expected)
