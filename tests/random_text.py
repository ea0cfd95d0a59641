"Input for toy checkpoints that needs no data set and no word list."

import numpy as np

from eara_nb.engine._toys import WORDS
from eara_nb.words._spans import Span


def random_pairs(count):
    "Pairs of nonsense in the toy checkpoints' words: about 30 to a sentence, and unevenly so."
    random = np.random.default_rng(0)
    lengths = random.lognormal(3.25, 0.45, 2 * count).clip(3, 90)
    sentences = [" ".join(random.choice(WORDS, int(length))) for length in lengths]
    return list(zip(sentences[::2], sentences[1::2], strict=True))


def first_word(text):
    "A tagger that takes every sentence to begin with a drug."
    return [Span(0, len(text.split()[0]), "medication")]
