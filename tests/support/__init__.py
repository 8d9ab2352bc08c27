"""What the tests share: small models, oracles, fault injection and a fork server."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FORMATS = ROOT / "tests" / "formats"
