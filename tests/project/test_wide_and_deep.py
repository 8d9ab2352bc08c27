"""The Wide&Deep example, and its reader of delimited files."""

import gzip
import random
import re
import zlib

import pytest
import torch
from sklearn.metrics import roc_auc_score

from examples import delimited, wide_and_deep
from examples.delimited import CENSUS, CRITEO, FormatError
from tests.support import ROOT
from tests.support.helpers import assert_identical

PUBLISHED = ROOT.parent / "shared" / "data"
ROWS = 5003


def census(count, seed=0):
    """Made-up people, whose income follows from their work and their age."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        age, work = draw.randint(17, 90), draw.choice(["Baker", "Pilot", "Night-porter", "?"])
        is_rich = draw.gauss(age / 30 + 2 * (work == "Pilot"), 0.4) > 2.4
        person = [age, "Private", draw.randint(10_000, 20_000), "College", 10, "Single", work]
        rest = ["Alone", "Other", "Female", 0, 0, 40, "Peru", ">50K" if is_rich else "<=50K"]
        rows.append([str(each) for each in person + rest])
    return rows


def criteo(count, seed=0):
    """Made-up clicks, which follow from C1."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        click = draw.randrange(2)
        integers = [draw.choice(["", "-1", "0", "7", "4056"]) for _ in range(13)]
        others = [draw.choice(["", "05db9164", "a9e1f00d"]) for _ in range(25)]
        rows.append([str(click), *integers, f"{0xABC0 + click:08x}", *others])
    return rows


def text_of(rows, separator=", ", end="\n"):
    return "".join(separator.join(cells) + end for cells in rows)


def changed(rows, change):
    return [[change(cell) for cell in cells] for cells in rows]


@pytest.fixture
def save(tmp_path):
    def save(content, name="records.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


FORMS = {
    "semicolons": lambda rows, _: text_of(rows, ";"),
    "tabs": lambda rows, _: text_of(rows, "\t"),
    "bars": lambda rows, _: text_of(rows, " | "),
    "windows": lambda rows, _: "\ufeff" + text_of(rows, ",", "\r\n"),
    "blank rows": lambda rows, _: "\n" + text_of(rows, end="\n \n"),
    "upper case": lambda rows, _: text_of(rows).upper(),
    "quotes": lambda rows, _: text_of(changed(rows, '"{}"'.format)),
    "full stops": lambda rows, _: "|1x3 A title\n" + text_of(rows, end=".\n"),
    "last separator": lambda rows, _: text_of(rows, ",", ",\n"),
    "padded title": lambda rows, names: text_of([["Export"] + [""] * (len(names) - 1), *rows]),
    "header": lambda rows, names: text_of([[n.upper().replace("-", "_") for n in names], *rows]),
    "other header": lambda rows, names: text_of([[f"{n} (raw)" for n in names], *rows]),
    "numbered header": lambda rows, names: text_of([map(str, range(len(names))), *rows]),
    "reordered": lambda rows, names: text_of(each[::-1] for each in [names, *rows]),
    "index": lambda rows, names: text_of([["", *names], *(["9", *each] for each in rows)]),
    "floats": lambda rows, _: text_of(
        changed(rows, lambda c: re.sub(r"^(-?\d{1,5})$", r"\1.0", c))
    ),
    "NA": lambda rows, _: text_of(changed(rows, lambda cell: "NA" if cell in "?" else cell)),
}


@pytest.mark.parametrize(("layout", "rows"), [(CENSUS, census(12)), (CRITEO, criteo(12))])
def test_a_file_reads_the_same_however_it_was_saved(save, layout, rows):
    place = layout.columns.index(layout.label)
    labels = [float(cells[place] in ("1", ">50K")) for cells in rows]
    unlabelled = [cells[:place] + cells[place + 1 :] for cells in rows]
    clean = delimited.read(save(text_of(rows)), ROWS)
    assert clean.ids.shape == (12, len(layout.fields))
    for name, form in FORMS.items():
        found = delimited.read(save(form(rows, layout.columns)), ROWS)
        assert (found.layout, found.labels.tolist()) == (layout, labels), name
        assert torch.equal(found.ids, clean.ids), name
        found = delimited.read(save(form(unlabelled, layout.fields)), ROWS)
        assert found.labels is None, name
        assert torch.equal(found.ids, clean.ids), name


def test_ids_are_a_stable_hash_of_the_field_and_its_value(save):
    row = ["1", "0", "1", "-1", "1000", "1010", *[""] * 8, "000000ff", *[""] * 25]
    (ids,) = delimited.read(save(text_of([row], "\t")), ROWS).ids.tolist()
    keys = [b"I1=0", b"I2=1", b"I3=-1", b"I4=48", b"I5=48", b"I6=", b"C1=255", b"C26="]
    assert [*ids[:6], ids[13], ids[38]] == [zlib.crc32(key) % ROWS for key in keys]


def spoilt(rows, place, text):
    rows[2][place] = text
    return "Title\n" + text_of(rows, "\t")


def test_a_fault_is_named_with_its_line(save, tmp_path):
    for content, message in [
        (spoilt(census(9), 0, "old"), "line 4: age is 'old', not a whole number. Write"),
        (spoilt(census(9), 2, "77.000"), "line 4: fnlwgt is '77.000'"),
        (spoilt(census(9), 14, "rich"), "line 4: the label is 'rich'. Use"),
        (spoilt(census(9), 1, '"Private'), "line 4: 15 fields are needed, and it has 2.*quote"),
        (spoilt(census(9), 1, "a\tb"), "line 4: 15 fields are needed, and it has 16"),
        (spoilt(census(9), 13, "Perú").encode("latin-1"), "line 4: it is not UTF-8"),
        (spoilt(criteo(9), 0, "2"), "line 4: the label is '2'"),
        (spoilt(criteo(9), 14, "1.2E+45"), "line 4: C1 is .* not hexadecimal.*as text"),
        (text_of([census(1)[0][:9], *census(9)]), "line 1: 15 fields are needed, and it has 9"),
        (text_of(each[:13] + each[14:] for each in census(3)), "line 1: native-country .* label"),
        (text_of([criteo(1)[0][1:], [""] * 39], "\t"), "line 2: every field is empty. Delete"),
        (text_of([[""] * 39, criteo(1)[0][1:]], "\t"), "line 1: every field is empty"),
        (text_of(each[:9] for each in census(3)), "line 1: rows have 9 fields.*header"),
        (text_of([[*CENSUS.columns, "Age"]]), "line 1: two columns are named age"),
        (text_of([["job", "age", *CENSUS.columns[2:]]]), "line 1: column 2 is age, where work"),
        (text_of([CENSUS.columns]), "line 2: no record follows"),
        (text_of(census(3), " "), "line 1: no row has the fields.*commas"),
        ("", "line 1: no row"),
        (text_of(census(3)).encode("utf-16"), "line 1: it is not UTF-8"),
        (gzip.compress(text_of(census(3)).encode()), "line 1: .*Unpack"),
    ]:
        with pytest.raises(FormatError, match=f"records.txt, {message}"):
            delimited.read(save(content), ROWS)
    with pytest.raises(FormatError, match="absent cannot be read"):
        delimited.read(tmp_path / "absent", ROWS)


@pytest.fixture
def files(save):
    return [save(text_of(census(600)), "train"), save(text_of(census(200, 1)), "test")]


@pytest.fixture
def run(lender, monkeypatch, tmp_path, capsys, one_thread):
    """Runs the example on borrowed workers, and returns its output, AUC and predictions."""
    monkeypatch.setattr("paralleltrain.driver.workers.Pool", lender)

    def run(files, flags):
        out = tmp_path / "predictions"
        wide_and_deep.main([*map(str, files), "--predictions", str(out), *flags.split()])
        printed = capsys.readouterr().out
        predictions = torch.tensor([float(line) for line in out.read_text().splitlines()])
        return printed, float(re.search(r"Test AUC: (.*)", printed)[1]), predictions

    return run


SMALL = f"--vocabulary {ROWS} --batch-size 50 --epochs 2"


@pytest.mark.parametrize(
    "flags",
    [
        "--workers 1",
        "--workers 2 --row-averaging touched",
        "--workers 2 --placement host --full-batch",
        "--workers 2 --placement server --servers 1 --cache 400",
    ],
)
def test_it_learns_and_predicts_probabilities(run, files, flags):
    printed, auc, predictions = run(files, f"{SMALL} {flags}")
    labels = [cells[-1] == ">50K" for cells in census(200, 1)]
    assert auc == pytest.approx(roc_auc_score(labels, predictions), abs=1e-4)
    assert auc > 0.9
    assert 0 < predictions.min() < predictions.max() < 1
    assert ("Cache hit rate" in printed) == ("--cache" in flags)
    if flags == "--workers 1":
        torch.testing.assert_close(predictions, run(files, f"{SMALL} --plain")[2])


def test_a_resumed_run_equals_an_unbroken_one(run, files, tmp_path):
    flags = f"{SMALL} --workers 2 --seed 3"
    run(files, f"{flags} --epochs 1 --checkpoints {tmp_path / 'saved'}")
    printed, _, resumed = run(files, f"{flags} --checkpoints {tmp_path / 'saved'} --resume")
    assert "Trained on 600 records" in printed
    assert_identical(resumed, run(files, flags)[2])


def test_criteos_unlabelled_test_file_is_predicted_for(run, save):
    asked = criteo(30, 1)
    train = save(text_of(criteo(500), "\t"), "train")
    test = save(text_of((cells[1:] for cells in asked), "\t"), "test")
    printed, auc, predictions = run([train, test], f"{SMALL} --plain")
    assert "450 records to train on, 50 to test on (held out" in printed
    assert auc > 0.95
    assert roc_auc_score([int(cells[0]) for cells in asked], predictions) > 0.95


def test_wrong_arguments_are_refused(files, save, capsys):
    train, test = files
    unlabelled = save(text_of(cells[:-1] for cells in census(9)), "unlabelled")
    for arguments, message in [
        (f"{train} --cache 9", "--cache needs --placement"),
        (f"{train} --placement host --servers 2", "--servers needs"),
        (f"{train} --placement host --row-averaging all", "is for replicas"),
        (f"{train} --resume", "needs --checkpoints"),
        (f"{train} --plain --checkpoints saved", "saves no checkpoints"),
        (f"{train} {test} --predictions {test}", "would overwrite"),
        (f"{train} --predictions {test}/out", "folder that exists"),
        (f"{unlabelled}", "no income column"),
        (f"{train} {save(text_of(criteo(9)), 'clicks')}", "one layout"),
        (f"{train} {save(text_of(census(1)), 'one')}", "one class only"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            wide_and_deep.main(arguments.split())
        assert message in capsys.readouterr().err


@pytest.mark.skipif(not (PUBLISHED / "adult.test").exists(), reason="needs the census files")
@pytest.mark.slow
def test_two_workers_match_a_plain_loop_on_the_published_census(run):
    files = [PUBLISHED / "adult.data", PUBLISHED / "adult.test"]
    printed, auc, _ = run(files, "--workers 2")
    assert "32,561 records to train on, 16,281 to test on\n" in printed
    assert auc >= 0.9
    assert auc == pytest.approx(run(files, "--plain")[1], abs=0.003)
