"""Negation, doubt and conditions, in invented, model-labelled wordings."""

import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb.words._negation import in_words, scopes, status_at

STATUSES = {"=": "stated", "~": "denied", "?": "possible", "@": "conditional"}
FINDING = re.compile(r"\[([=~?@])(.*?)\]")
WORDINGS = """
Denies [~fever], [~chills], or [~cough].
She denied any [~chest pain], [~palpitations] and [~syncope].
Denies: [~fever], [~chills]
No [~fever] (T 36.8) or [~rigors].
[=Cough] (no [~blood]) and [=wheeze].
Neither [~fever] nor [~rash].
He doesn't have a [~headache].
She has not complained of [~nausea].
He has not noted any [~bleeding].
[=Pneumonia] without [~effusion].
The [=screen] is negative for [~stroke].
No [~stroke] was found on the screen.
No [~masses], [~nodes] and [~scars] were seen.
No [~fracture], [~dislocation], or [~soft tissue swelling].
No growth of [~E. coli] or [~Klebsiella].
No [~mass] over 1.5 cm or [~cyst].
Denies [~fever], reports [=chills].
Denies [~fever] and endorses [=chills].
No [~fever], has a [=cough].
Has a [=cough], no [~fever].
No [~allergies], [=smokes] daily, no [~alcohol].
No [~allergies], never [~smokes], no [~alcohol].
Negative for [~rash], positive for [=itching].
Negative for [~rash] and [~itching].
No [~fever] but a [=cough].
No [~fever]; [=cough].
No [~fever]. [=Cough].
No [~fever], the [=cough] persists.
No [~edema], [=lungs] are clear.
No [~pain] other than a [=headache].
A man with no [~history] presents with [=chest pain].
No [~distress], [=alert] and [=oriented].
No [~vomiting], mild [=nausea].
No [~fever], [=cough] not [~improving].
An [~effusion] was not seen.
[~Thrombus] is not clearly identified on this study.
The [~murmur] is absent.
[~Reflexes] absent bilaterally.
Absent [~pulses], [=cold foot].
The [~rash] has resolved.
[~Nausea] and [~vomiting] have resolved.
[~Fever], [~chills], and [~cough] are absent.
He has a [=cough] and the [~fever] has resolved.
[=Cough] persists, [~fever] resolved.
A [~rash], which has now resolved.
No [~fever], [~rash] resolved.
[~Embolism] was ruled out.
Suspected [~embolism] was excluded.
He was ruled out for [~infarction].
[=Walking] [~pain]-free.
An [~HIV]-negative [=man].
Negative [~Murphy sign], [=tender] epigastrium.
No change in the [=effusion].
No significant interval increase in the [=nodule].
Not only [=fever] but also [=cough].
Gram-negative [=rods].
[=Sepsis] with gram -ve [=rods].
[=CT] with and without [=contrast].
The [=rash] has not resolved.
The [=rash] hasn't completely resolved.
He is not [=pain]-free.
Not without [=pain].
She does not deny [=drinking].
[=Free air] under the diaphragm.
[=Surgery] in May for a [=hernia].
[=Walk] as much as possible.
[?Appendicitis] is not ruled out.
[?Pneumonia] cannot be excluded.
[?Abscess] can't be entirely ruled out.
[?Fracture] has not yet been excluded.
Cannot exclude [?pneumonia].
Unable to rule out [?ischemia].
[=Chest pain], rule out [?infarction].
R/O [?sepsis]
[?Pneumonia] is possible.
Possible early [?pneumonia].
[=Dyspnea], ?[?PE]
[?Embolism] is unlikely.
[=Opacity] may represent [?atelectasis].
[=Fever], concerning for [?sepsis].
No [~fever], possible [?pneumonia].
No findings to suggest [~pneumonia].
No concern for [~sepsis].
[=Return] if you develop [@chest pain], [@fever] or [@dyspnea].
If [@fever] develops, call the [=clinic].
Call if the [@pain] persists and you have [@fever].
Do not [~drive] if [@dizzy].
[=Tylenol] as needed for [=pain].
Should you notice [@bleeding], please stop [=aspirin].
[~Cough]: no; [=fever]: yes
[=Cough]: yes, [~fever]: no, [=rash]: yes
[~Cough]: no [=Fever]: yes [~Rash]: none
[~Vomiting]: denies. [=Diarrhea]: reports.
[~Palpitations]: negative
[~Chest pain]? No.
[~Smoking] - never
[~Allergies]: none known
[=Lungs]: no [~wheeze]
No [~cough], [=fever]: yes
[?Embolism]: unlikely
(-) [~fever]
(+) [=fever] (-) [~chills] (+) [=cough]
[~Fever] (-), [=cough] (+)
[=Fever] (+) [~cough] (-)
[~Strep] swab -ve.
[=Strep] swab +ve.
[=Urine] -ve for [~blood], +ve for [=protein]
-[~edema], +[=rash]
+[=edema], -[~rash]
ROS: -[~fever], -[~chills]
Nil [~vomiting] overnight.
[~Fever] (-) [=cough] (+)
[~HIV] -ve [=HBV] +ve
Denies [~fever] (+) [=cough]
He declined [~surgery].
[~Surgery] was declined.
[=Hemoglobin] declined to 7 with [=melena].
Her [=memory] has declined.
We decided against [~anticoagulation].
No [~dyspnea], [=cough] improving.
No [~rash], started [=amoxicillin].
No [~fever] today, [=vomited] twice.
Denies [~pain] and is eating a normal [=diet].
No [~fever], [~swelling], [~increased thirst] or [~tingling].
No [~pain], some [=swelling].
[~Cultures] negative last week.
It is not possible to exclude [?embolism].
No [~rash] (neither new nor old), [~itching] or [~hives].
No [~change] in the [=murmur].
Without further [~progression] of the [=tumor].
Denies [~change in appetite], [~nausea] or [~bloating].
He takes no [~tablets] for his [=gout].
Isolate until the [@swab] is negative.
Restart once the [@bleeding] has resolved.
The [=swelling] has almost resolved.
Partial resolution of the [=infiltrate].
The film does not show [~free air].
[~Seizure] free since June.
She is now [~chest pain] free.
[=Apixaban] instead of [~warfarin].
[~Fever] (T 39) has resolved.
[=Cough], [~fever] (resolved)
The [=scan] failed to show a [~stone].
[=Lungs] clear, no [~wheezes], [~rales] or [~rhonchi], [=heart] regular.
No [~fever] overnight and she [=slept] well.
Patient isn’t [~short of breath].
No  evidence   of  [~bleeding];  negative   for [~mass].
- [=Aspirin] daily
-[=Aspirin] daily
"""


@pytest.mark.parametrize("marked", WORDINGS.strip().splitlines())
def test_wordings(marked):
    text = FINDING.sub(r"\2", marked)
    findings = [(hit.start() - 3 * n, hit[2], STATUSES[hit[1]]) for n, hit in enumerate(FINDING.finditer(marked))]
    for spelling in (text, text.lower(), text.upper()):
        found = scopes(spelling)
        assert [(start, words, status_at(found, start, start + len(words))) for start, words, _ in findings] == findings
    prose = in_words(text)  # must mean the same
    found, places = scopes(prose), [re.search(rf"\b{re.escape(words)}", prose).span() for _, words, _ in findings]
    assert [status_at(found, *place) for place in places] == [status for _, _, status in findings]


@pytest.mark.parametrize(
    ("text", "prose"),
    [
        ("Cough: no; fever: yes", "no Cough; fever"),
        ("Tobacco: denies", "no Tobacco"),
        ("ROS: chest pain: No. Rash: reports.", "ROS: no chest pain. Rash."),
        ("Cough: no Fever: yes", "no Cough; Fever"),
        ("Chest pain? No.", "no Chest pain."),
        ("- Smoking - never\n- Alcohol: none", "- no Smoking\n- no Alcohol"),
        ("Palpitations: negative", "negative for Palpitations"),
        ("Cough: no, fever: yes", "no Cough; fever"),
        ("No cough, fever: yes", "No cough; fever"),
        ("(-) rash, (+) joint pain", "no rash; joint pain"),
        ("HIV -ve HBV +ve", "HIV negative; HBV positive"),
        ("(-) fever", "no fever"),
        ("(+) fever (-) chills", "fever no chills"),
        ("Fever (-), cough (+)", "Fever negative, cough positive"),
        ("CT (-) for bleed", "CT negative for bleed"),
        ("-edema, +rash", "no edema; rash"),
        ("ROS: -fever, -chills", "ROS: no fever, no chills"),
        ("Abdomen: + guarding, - rebound", "Abdomen: guarding, no rebound"),
        ("Strep -ve", "Strep negative"),
        ("HIV+ve, HBV-ve", "HIV positive, HBV negative"),
        ("Nil vomiting", "no vomiting"),
        ("Dyspnea, ?PE", "Dyspnea, possible PE"),
    ],
)
def test_forms_and_signs_in_words(text, prose):
    assert in_words(text) == prose


@pytest.mark.parametrize(
    "text",
    [
        "- Continue aspirin\n- Start a statin",
        "-Continue aspirin\n-Start a statin",
        "Plan: -continue aspirin -start a statin",
        "- Abdomen soft",
        "Take 1-2 tablets for 5 - 7 days",
        "2+ edema, 1+ pulses",
        "HER2+ tumor, CD4+ cells",
        "Base excess -3, T-score -2.5, balance +500 mL",
        "aspirin + clopidogrel +/- heparin",
        "HLA-A, -DR, -DQ",
        "pre- and post-operative",
        "Is it pain? Perhaps.",
        "Lungs: no wheeze",
        "Nil by mouth",
        "Warfarin, 2019 - present",
        "-Lungs: clear\n-Heart: regular",
    ],
)
def test_other_dashes_and_signs_stay(text):
    assert in_words(text) == text


quick = settings(derandomize=True, deadline=None, max_examples=150)
PIECES = re.findall(r"\w+ ?|\W", FINDING.sub(r"\2", WORDINGS))
texts = st.lists(st.sampled_from([*sorted(set(PIECES)), *", ,.;:\n()İ😀\u00a0"]), max_size=25).map("".join)


@quick
@given(texts | st.text(max_size=30))
def test_scopes_are_in_order_and_apart_from_every_cue(text):
    found = scopes(text)
    spans = [span for scope in found for span in sorted([(scope.start, scope.end), scope.cue])]
    offsets = [0, *(offset for span in spans for offset in span), len(text)]
    assert offsets == sorted(offsets) and all(start < end for start, end in spans)
    for at in range(len(text)):
        holding = [scope.status for scope in found if scope.start <= at < scope.end]
        assert [status_at(found, at, at + 1)] == (holding or ["stated"])


@quick
@given(texts, texts)
def test_case_and_other_sentences_change_nothing(first, second):
    assert scopes(first.upper()) == scopes(first)
    both = scopes(f"{first} today.\n{second}")
    assert [scope for scope in both if scope.end <= len(first) + 6] == scopes(f"{first} today.")


@quick
@given(st.lists(st.tuples(st.sampled_from(["fever", "chest pain", "Rash"]), st.booleans()), min_size=1), st.data())
def test_a_form_reads_as_it_was_filled_in(answers, data):
    forms = [("{}: no", "{}: yes"), ("(-) {}", "(+) {}"), ("{} -ve", "{} +ve"), ("denies {}", "reports {}")]
    form, between = data.draw(st.sampled_from(forms)), data.draw(st.sampled_from([", ", "; ", ". ", "\n"]))
    text = between.join(form[present].format(finding) for finding, present in answers)
    denied = [finding for finding, present in answers if not present]
    for wording in (text, in_words(text)):
        assert [wording[scope.start : scope.end] for scope in scopes(wording)] == denied


def steps(text):
    "The lines of Python that reading `text` runs."
    count, tracer = 0, sys.gettrace()

    def step(*_):
        nonlocal count
        count += 1
        return step

    sys.settrace(step)
    try:
        scopes(in_words(text) + text)
    finally:
        sys.settrace(tracer)
    return count


@pytest.mark.parametrize("unit", ["no ", "a, ", "(no ", "() ", "-ab, +cd ", "a: no ", "possible a absent, ", "a and "])
def test_work_grows_with_the_length_and_no_faster(unit):
    short, long = (steps(f"no {unit * times} is absent") for times in (50, 200))
    assert long < 4.5 * short


def test_the_longest_sentences():
    listed = "Denies " + "fever, " * 14_000 + "or rash"
    assert [scope[:3] for scope in scopes(listed)] == [(7, len(listed), "denied")]
    form = "Cough: no; fever: yes; " * 4_000
    assert [scope.start for scope in scopes(form)] == list(range(0, len(form), 23))
    assert in_words(form) == "no Cough; fever; " * 4_000
    assert scopes("a" * 100_000) == []
