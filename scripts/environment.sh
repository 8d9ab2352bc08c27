# Sourced with $extra set: makes .venv, installs the project with that extra, and activates it.
stamp="$root/.venv/installed-$extra"
if ! cmp -s "$root/setup.cfg" "$stamp"; then
    [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    echo "Installing into .venv; this takes a minute or two, once."
    # torch goes first and exactly: asked for by a range, pip takes the newest CUDA build.
    "$root/.venv/bin/python" -m pip install --quiet torch==2.13.0
    # Few of the extras' thousands of modules are ever imported.
    "$root/.venv/bin/python" -m pip install --quiet --no-compile --editable "$root[$extra]"
    cp "$root/setup.cfg" "$stamp"
fi
PATH="$root/.venv/bin:$PATH"
