# The public names. This file is written by hand: see nbs/reference/tools/01_api.ipynb.
from .data._corpora import read_corpus as read_corpus
from .data._datasets import load_dataset as load_dataset
from .data._errors import InputError as InputError
from .data._pairs import read_pairs as read_pairs
from .data._text import File as File
from .engine._index import build_index as build_index
from .meaning._compare import compare as compare
from .meaning._match import match as match
from .meaning._reading_less import change_totals as change_totals
from .meaning._reading_less import shorten as shorten
from .meaning._track_changes import track_changes as track_changes
from .meaning._verify import verify as verify
from .models._estimators import PromptModel as PromptModel
from .models._estimators import SimilarityModel as SimilarityModel
from .models._estimators import load_model as load_model
from .study._cross_validation import cross_validate as cross_validate
from .study._cross_validation import few_shot as few_shot
from .tools._record_page import RecordPage as RecordPage
from .words._concepts import tag_concepts as tag_concepts
from .words._glossary import Glossary as Glossary
from .words._glossary import add_paraphrases as add_paraphrases
from .words._tagger import Tagger as Tagger
from .words._tagger import tag as tag

__version__: str
