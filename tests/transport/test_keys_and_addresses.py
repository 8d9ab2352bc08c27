"""Key files, and addresses as people type them."""

import json

import pytest

from paralleltrain import cli
from paralleltrain.transport import keys
from paralleltrain.transport.addresses import Address


def test_keygen_makes_a_private_key_and_never_replaces_one(tmp_path, capsys):
    path = tmp_path / "key"
    assert cli.main(["keygen", str(path)]) == 0
    secret = keys.read_key_file(path)
    assert (path.stat().st_mode & 0o777, len(secret)) == (0o600, 32)
    assert cli.main(["keygen", str(path)]) == 2
    assert "exists already" in capsys.readouterr().err
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.replace(secret.hex(), secret.hex().upper()).encode(encoding))
        assert keys.read_key_file(path) == secret


def test_a_key_file_of_version_1_gives_the_same_keys_for_good(tmp_path):
    (path := tmp_path / "key").write_text('{"paralleltrain key": 1, "secret": "%s"}' % ("07" * 32))
    path.chmod(0o400)
    assert (
        keys.pair_for(keys.read_key_file(path), "server").public
        == b"L@hB]Jf$3ZyBPE-GBTz&03laM!(=g/!@=ka+3y]:"
    )


def test_addresses_as_people_type_them():
    forms = {" TCP://Node-1:55/ ": ("node-1", 55), "*:55": ("0.0.0.0", 55), "[::1]:55": ("::1", 55)}
    assert {text: Address.parse("listen", text) for text in forms} == forms
    for text in ("node", "5555", "node:0", "node:70000", "ipc://x:1", "a b:1", "::1:55"):
        with pytest.raises(ValueError, match="listen takes HOST:PORT"):
            Address.parse("listen", text)
