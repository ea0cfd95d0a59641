"""Run a job in another process, and kill it.

Jobs are forked from a server that has imported this module, so none spends its short life on imports.
"""

import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import pytest

# Three moments in `make test`, and twenty in `make test-full`.
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20))]
needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="the jobs are forked")


def _warm_up():
    import transformers.models.bert.modeling_bert  # noqa: F401

    import eara_nb
    from eara_nb.engine import _training
    from eara_nb.study import (
        _runner,  # noqa: F401
        _summaries,  # noqa: F401
    )
    from eara_nb.words._concepts import default_concept_table

    _training.EVERY = _training.PATIENCE = 0  # so that a kill often lands in the writing of a checkpoint
    eara_nb.tag("fever"), eara_nb.add_paraphrases("afebrile"), default_concept_table()


def _child(job, args, begun):
    begun.set()
    sys.exit(job(*args))


def start(job, *args):
    "A process that has just begun `job(*args)`, a function of some module. Its exit code is what the job returns."
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mishaps"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setenv("EARA_TEST_SERVER", "1")
        patch.setenv("OMP_NUM_THREADS", "1")  # forking is safe only without threads
        process = context.Process(target=_child, args=(job, args, begun := context.Event()))
        process.start()
    assert begun.wait(300)
    return process


def finish(job, *args):
    "Run the job to its end, and return the seconds that it took."
    process, begun = start(job, *args), time.monotonic()
    process.join()
    assert process.exitcode == 0
    return time.monotonic() - begun


def kill(seed, seconds, job, *args):
    "Kill a job that takes about `seconds`, at a seeded moment. Whatever the moment, what it leaves must be sound."
    process = start(job, *args)
    process.join(random.Random(seed).uniform(0, seconds))
    process.kill()
    process.join()
    assert process.exitcode in (0, -9)


if os.environ.get("EARA_TEST_SERVER"):
    _warm_up()
