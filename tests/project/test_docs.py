"""The README and the manual: their code runs, their commands parse, and their links lead on."""

import re
import shlex
import symtable
import textwrap
from pathlib import Path

import pytest

from paralleltrain import ParallelWrapper, cli
from paralleltrain.checkpoint import checkpoint, weights
from paralleltrain.cli import config, parser
from paralleltrain.data import minibatch
from paralleltrain.driver import workers as driver
from paralleltrain.listeners import rows
from paralleltrain.protocol import host_messages
from paralleltrain.transport import keys
from tests.support import ROOT

README = ROOT / "README.md"
FIRST_RUN = ROOT / "docs" / "first-run.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)

#: What the first run leaves behind, but untrained. The manual's examples go on from there.
PREAMBLE = """
import torch
from torch.utils.data import DataLoader, TensorDataset
from paralleltrain import ParallelWrapper

x = torch.randn(6000, 20)
y = (x[:, 0] + x[:, 1] > 0).long()
train_loader = DataLoader(TensorDataset(x[:5000], y[:5000]), batch_size=32, shuffle=True)
test_loader = DataLoader(TensorDataset(x[5000:], y[5000:]), batch_size=250)
model = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
wrapper = (
    ParallelWrapper.Builder(model)
    .optimizer(torch.optim.Adam(model.parameters(), lr=1e-2))
    .loss(torch.nn.functional.cross_entropy)
    .workers(2)
    .build()
)
wrapper.close()
"""
#: Blocks that are only compiled: the page, some text of the block, and why it cannot run here.
NOT_RUN = [
    ("monitor-training.md", "WandbListener(", "The trackers need accounts or servers."),
    ("use-several-machines.md", "tune(builder", "It waits for other hosts, on every interface."),
    (
        "use-several-machines.md",
        '.listen("0.0.0.0:5555"',
        "It waits for other hosts, on every interface.",
    ),
]
#: A block with any of these would reach beyond this machine's CPU, and must be listed above.
OUT_OF_REACH = re.compile(r"""\.listen\(|0\.0\.0\.0|https?://|["']cuda|\.cuda\(|["']ray["']""")


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, *languages):
    """Padded, so that a traceback gives the line in the page."""
    text = text_of(page)
    return [
        "\n" * text.count("\n", 0, found.start(3)) + textwrap.dedent(found[3])
        for found in FENCE.finditer(text)
        if found[2] in languages
    ]


def python_in(page):
    return blocks(page, "python", "py")


def commands_in(page):
    """The arguments of each call of `paralleltrain` in a shell block."""
    lines = "\n".join(blocks(page, "sh", "bash")).replace("\\\n", " ").splitlines()
    calls = (re.match(r"(\w+=\S+ +)*(python -m )?paralleltrain (.*)", line) for line in lines)
    return [shlex.split(call[3], comments=True) for call in calls if call]


def anchors_in(page):
    """As GitHub makes them from the headings."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.MULTILINE):
        slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        tries = (slug, *(f"{slug}-{number}" for number in range(1, len(anchors) + 1)))
        anchors.add(next(each for each in tries if each not in anchors))
    return anchors


def links_in(page):
    """The file and the anchor of each relative link."""
    prose = re.sub(r"`[^`\n]*`", "code", FENCE.sub("", text_of(page)))
    targets = [each for each in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in each]
    parts = (each.partition("#") for each in targets)
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, _, anchor in parts]


def names_set_by(code):
    symbols = symtable.symtable(code, "example", "exec").get_symbols()
    return {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}


def pages_with(find):
    found = [page for page in PAGES if find(page)]
    return pytest.mark.parametrize("page", found, ids=[str(p.relative_to(ROOT)) for p in found])


@pytest.fixture
def script(lender, monkeypatch, tmp_path):
    """The globals of a user's script, in an empty folder and with borrowed workers."""
    monkeypatch.setattr(driver, "Pool", lender)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    yield names
    for each in names.values():
        if isinstance(each, ParallelWrapper):
            each.close()
    names.clear()


def run(page, script):
    """Returns how many blocks ran."""
    listed = [text for name, text, _ in NOT_RUN if name == page.name]
    count = 0
    for block in python_in(page):
        code = compile(block, page, "exec")
        if not any(text in block for text in listed):
            assert not OUT_OF_REACH.search(block), f"List this block in NOT_RUN:\n{block.strip()}"
            exec(code, script)
            count += 1
    return count


@pytest.mark.parametrize("way", ["plain loop", "wrapper"])
def test_each_way_in_the_readme_trains_a_good_model(script, way):
    setup, plain_loop, wrapper = python_in(README)
    for block in (setup, plain_loop if way == "plain loop" else wrapper):
        exec(compile(block, README, "exec"), script)
    inputs, targets = script["test_loader"].dataset.tensors
    assert (script["model"](inputs).argmax(1) == targets).float().mean() > 0.9


def test_the_first_run_trains_a_good_model(script, capsys):
    run(FIRST_RUN, script)
    assert float(re.search(r"'accuracy': ([\d.]+)", capsys.readouterr().out)[1]) > 0.9
    assert names_set_by(PREAMBLE) <= script.keys(), "The manual goes on from these names."


@pages_with(lambda page: page not in (README, FIRST_RUN) and python_in(page))
def test_the_code_of_a_page_runs(page, script):
    exec(PREAMBLE, script)
    listed = sum(name == page.name for name, _, _ in NOT_RUN)
    assert run(page, script) == len(python_in(page)) - listed, "NOT_RUN is out of date."


def test_the_job_in_the_page_of_the_command_trains(script, capsys):
    page = ROOT / "docs" / "reference" / "command-line.md"
    Path("job.py").write_text(next(each for each in python_in(page) if "# job.py" in each))
    Path("job.toml").write_text(blocks(page, "toml")[0])
    assert cli.main(["train", "--config", "job.toml", "--workers", "2"]) == 0, capsys.readouterr()
    assert Path("model.safetensors").exists()


@pages_with(commands_in)
def test_the_commands_of_a_page_parse(page):
    for arguments in commands_in(page):
        if not {"--help", "--version"} & set(arguments):
            assert parser.parse(arguments).command == arguments[0]


def test_links_lead_to_files_and_headings():
    anchors = {page: anchors_in(page) for page in PAGES}
    broken = [
        f"{page.name} -> {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links_in(page)
        if not target.exists() or (anchor and anchor not in anchors.get(target, [anchor]))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [README]
    for page in reached:
        reached += {target for target, _ in links_in(page) if target in PAGES} - set(reached)
    assert [page.name for page in PAGES if page not in reached] == []


def test_the_table_of_formats_has_the_versions_that_are_written():
    table = text_of(ROOT / "docs" / "reference" / "formats.md")
    assert dict(re.findall(r"^\| \[(.*?)\]\S* \| (\d+) \|", table, re.MULTILINE)) == {
        "Checkpoint": str(checkpoint.VERSION),
        "Weights file": str(weights.VERSION),
        "Minibatch file": str(minibatch.VERSION),
        "CSV and JSON Lines logs": str(rows._VERSION),
        "Config file": str(config.VERSION),
        "Key file": str(keys.VERSION),
        "Chrome trace": "1",
        "Protocol between hosts": str(host_messages.VERSION),
    }
