"""The versions that setup.cfg declares are those that tox tests."""

import configparser
import re

from tests.support import ROOT


def test_tox_pins_every_lower_bound():
    def versions(text, relation):
        found = re.findall(rf"([\w-]+){relation}([\d.]+)", text)
        return {name: re.sub(r"(\.0)+$", "", version) for name, version in found}

    config = configparser.ConfigParser()
    config.read([ROOT / "setup.cfg", ROOT / "tox.ini"])
    oldest = config["testenv:oldest"]
    extras = [config["options.extras_require"][name] for name in oldest["extras"].split(", ")]
    declared = "\n".join([config["options"]["install_requires"], *extras])
    assert versions(oldest["deps"], "==") == versions(declared, ">=")
    assert oldest["basepython"] == config["options"]["python_requires"].replace(">=", "python")
