"""The manual's examples run, and its links lead somewhere.

A page's `python` blocks, and the `eara` commands of its `sh` blocks, run in order in one empty folder. A file that an
example names is made for it, if it is in FURNITURE. A block or a command that holds the comment
`# skipped in tests: REASON` is only parsed.
"""

import ast
import io
import json
import re
import shlex
import shutil
from contextlib import redirect_stdout
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pandas as pd
import pytest
from cyclopts import CycloptsError
from markdown_it import MarkdownIt
from stand_ins import standing_in

from eara_nb import PromptModel, SimilarityModel, load_dataset
from eara_nb.data._files import bundled
from eara_nb.tools._cli import app, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SKIPPED = re.compile(r"# skipped in tests: \S")
SLOW = {"scale.md", "studies.md"}  # each trains dozens of networks, or starts a cluster

SCORED = load_dataset("sample", "train").head(46)[["id", "sentence1", "sentence2", "label"]]
SCORED["patient"] = [f"p{row // 2}" for row in range(len(SCORED))]
PAIRS, TEST = SCORED.head(34), SCORED.tail(12)
CLASSED = load_dataset("sample-nli", "train").head(40)[["sentence1", "sentence2", "label"]]
CLAIMS = CLASSED.assign(label=CLASSED["label"].map({"entailment": "agrees", "contradiction": "disagrees"})).dropna()
NOTES = pd.read_csv(bundled("sample/notes.csv")).head(6).assign(patient=["p0", "p1"] * 3)


def table(frame):
    return lambda path, toys: frame.to_csv(path, index=False)


def texts(path, toys):
    path.mkdir()
    for note in NOTES.itertuples():
        (path / f"{note.id}.txt").write_text(note.text, encoding="utf-8")


def workbook(path, toys):
    raters = {"Old": PAIRS["sentence1"], "New": PAIRS["sentence2"], "Ann": PAIRS["label"], "Ben": 3}
    pd.DataFrame(raters).to_excel(path, sheet_name="May", index=False)


def xmi(path, toys):
    path.mkdir()
    (path / "note.xmi").write_text(
        '<xmi:XMI xmlns:xmi="http://www.omg.org/XMI" xmlns:cas="http:///uima/cas.ecore" '
        'xmlns:textsem="http:///org/apache/ctakes/typesystem/type/textsem.ecore">'
        '<textsem:SignSymptomMention sofa="1" begin="3" end="8"/>'
        '<cas:Sofa xmi:id="1" sofaID="_InitialView" sofaString="No fever."/></xmi:XMI>'
    )


def saved(kind, pairs, **settings):
    return lambda path, toys: kind(settings=settings, verbose=False).fit(pairs).save(path)


FURNITURE = {
    "pairs.csv": table(PAIRS),
    "test.csv": table(TEST),
    "new.csv": table(TEST.drop(columns="label")),
    "export.csv": table(PAIRS.set_axis(["id", "Original", "Rewritten", "Grade", "patient"], axis=1)),
    "claims.csv": table(CLAIMS),
    "claims.txt": lambda path, toys: path.write_text("\n".join(TEST["sentence1"]), encoding="utf-8"),
    "graded.xlsx": workbook,
    "notes.csv": table(NOTES),
    "record.csv": lambda path, toys: shutil.copy(bundled("sample/record.csv"), path),
    "summaries.csv": table(pd.DataFrame({"patient": ["p0", "p1"], "summary": "No fever. Eats well."})),
    "notes/": texts,
    "NOTEEVENTS.csv.gz": table(pd.DataFrame({"SUBJECT_ID": 7, "CATEGORY": "Discharge summary", "TEXT": NOTES["text"]})),
    "ward.csv": table(pd.DataFrame({"term": ["TATT"], "paraphrase": ["tired all the time"]})),
    "examples.csv": lambda path, toys: shutil.copy(Path(__file__).parent / "cases/ward-labels.csv", path),
    "xmi/": xmi,
    "./biobert-base-cased": lambda path, toys: shutil.copytree(toys["bert"], path),
    "./my-bert": lambda path, toys: shutil.copytree(toys["bert"], path),
    "model": saved(SimilarityModel, PAIRS, epochs=0),
    "classifier": saved(PromptModel, CLASSED),
}


class Example(NamedTuple):
    line: int
    text: str
    is_python: bool


@cache
def tokens_of(file):
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return MarkdownIt().enable("table").parse(text)


def inlines_of(file, *kinds):
    return [child for token in tokens_of(file) for child in token.children or [] if child.type in kinds]


def examples_of(page):
    for fence in (token for token in tokens_of(page) if token.type == "fence"):
        first = fence.map[0] + 2
        if fence.info == "python":
            yield Example(first, fence.content, True)
        elif fence.info in ("sh", "bash"):
            for line in re.finditer(r"(?:.*\\\n)*.+", fence.content):
                if re.match(r"(?:[^#]*\s)?eara\s", line[0]):
                    yield Example(first + fence.content.count("\n", 0, line.start()), line[0], False)


def commands_of(line):
    "The arguments of each `eara` in a line of shell, and the file that `>` sends its output to, if any."
    # A variable stands for a number, such as a job's place in an array.
    words = shlex.shlex(re.sub(r"\$\{?\w+\}?", "1", line.replace("\\\n", "")), posix=True, punctuation_chars=True)
    words.whitespace_split = True
    runs = [list(run) for _, run in groupby(words, lambda word: set(word) <= set("|&;<>"))]
    for i, run in enumerate(runs):
        if "eara" in run:
            yield run[run.index("eara") + 1 :], runs[i + 2][0] if runs[i + 1 : i + 2] == [[">"]] else None


def furnish(names, written, toys):
    for name in names:
        if name in FURNITURE and name not in written and not Path(name).exists():
            FURNITURE[name](Path(name), toys)


def run_python(example, page, namespace, toys):
    tree = ast.parse("\n" * (example.line - 1) + example.text, page)  # so that a traceback shows the page's line
    if SKIPPED.search(example.text):
        tree.body = [node for node in tree.body if isinstance(node, ast.ImportFrom) and "eara_nb" in node.module]
    names = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    furnish(names, re.findall(r'\.save\("(.+?)"', example.text), toys)
    exec(compile(tree, page, "exec"), namespace)


def run_shell(example, toys):
    for arguments, target in commands_of(example.text):
        _, parsed, _ = app.parse_args(arguments)
        if not SKIPPED.search(example.text):
            furnish(arguments, [parsed.kwargs.get("out")], toys)
            with redirect_stdout(io.StringIO()) as output:
                assert main(arguments) == 0, "the command failed: see its standard error"
            if target:
                Path(target).write_text(output.getvalue(), encoding="utf-8")


def run_page(page, toys):
    namespace = {"__name__": "example"}
    for example in examples_of(page):
        try:
            run_python(example, page, namespace, toys) if example.is_python else run_shell(example, toys)
        except BaseException as error:  # pytest.fail raises no Exception
            error.add_note(f"{page.name}, line {example.line}:\n{example.text}")
            raise


@pytest.fixture(scope="module")
def hub(tmp_path_factory, toys):
    with standing_in(tmp_path_factory.mktemp("hub"), toys):
        yield


@pytest.mark.usefixtures("hub")
@pytest.mark.filterwarnings("ignore::UserWarning")  # toys spell words out, so their pairs are often cut short
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.name in SLOW else [])
        for page in PAGES
        if any(examples_of(page))
    ],
)
def test_examples_run(page, toys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":  # which trains on the whole sample
        monkeypatch.setattr("eara_nb.load_dataset", lambda *which: load_dataset(*which).head(32))
    run_page(page, toys)


@pytest.mark.parametrize("page", [page for page in PAGES if page.name in SLOW], ids=lambda page: page.name)
def test_the_slow_pages_commands_parse(page):
    for line in (example.text for example in examples_of(page) if not example.is_python):
        for arguments, _ in commands_of(line):
            app.parse_args(arguments)


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("sh", "eara check \\\n  absent.csv", AssertionError),
        ("sh", "eara tag fever | cat && eara check absent.csv", AssertionError),
        ("sh", "srun eara check a.csv --jsno  # skipped in tests: a cluster", CycloptsError),
        ("python", "SimilarityModel()", NameError),
        ("python", "# skipped in tests: hours\nfrom eara_nb import absent", ImportError),
    ],
)
def test_a_wrong_example_is_caught(language, text, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (page := tmp_path / "page.md").write_text(f"# Title\n\n```{language}\n{text}\n```\n")
    with pytest.raises(error, match=r"page\.md, line 4"):
        run_page(page, None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_prose_name_real_flags(page, capsys):
    for code in inlines_of(page, "code_inline"):
        if command := re.match(r"eara ([a-z]+)", code.content):
            assert command[1] in app and main([command[1], "--help"]) == 0, code.content
            known = re.findall(r"--[\w-]+", capsys.readouterr().out)
            assert set(re.findall(r"--[\w-]+", code.content)) <= {*known, "--help"}, code.content


def anchors_of(file):
    "The anchors that GitHub gives to the headings."
    tokens, anchors = tokens_of(file), []
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            anchor = re.sub(r"[^\w -]", "", "".join(part.content for part in heading.children).lower())
            anchors.append(anchor.replace(" ", "-"))
    return {f"{anchor}-{n}" if n else anchor for anchor in anchors for n in range(anchors.count(anchor))}


def test_links_resolve():
    broken = []
    for file in [*PAGES, *sorted(ROOT.glob("nbs/**/*.ipynb"))]:
        for link in inlines_of(file, "link_open", "image"):
            url = urlsplit(unquote(link.attrGet("href") or link.attrGet("src")))
            target = file.parent / url.path if url.path else file
            if not url.scheme and not (target.exists() and (not url.fragment or url.fragment in anchors_of(target))):
                broken.append(f"{file.name}: {url.geturl()}")
    assert not broken
