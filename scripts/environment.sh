# Sourced with $extra set: makes .venv, installs the project with that extra, and activates it.
# Workers and tests start many interpreters, which must not each compile what they import.
unset PYTHONDONTWRITEBYTECODE
stamp="$root/.venv/installed-$extra"
if ! cmp -s "$root/setup.cfg" "$stamp"; then
    [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    echo "Installing into .venv; this takes a minute or two, once."
    # Nothing is compiled ahead, as few of the thousands of modules are ever imported.
    # torch goes first and exactly: asked for by a range, pip takes the newest CUDA build.
    "$root/.venv/bin/python" -m pip install --quiet --no-compile torch==2.13.0
    "$root/.venv/bin/python" -m pip install --quiet --no-compile --editable "$root[$extra]"
    cp "$root/setup.cfg" "$stamp"
fi
PATH="$root/.venv/bin:$PATH"
