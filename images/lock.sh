#!/bin/sh
# Pins each image's Python packages in images/<name>.txt, and the checkout's in constraints.txt.
# It needs uv, and no GPU. Arguments go to uv: `images/lock.sh --upgrade` moves the pins.
set -eu
cd "$(dirname "$0")/.."

lock() {
    name=$1
    shift
    uv pip compile pyproject.toml --output-file "images/$name.txt" --quiet --no-annotate \
        --python-version 3.11 --python-platform x86_64-manylinux_2_36 \
        --custom-compile-command images/lock.sh --extra cluster "$@"
}

lock data --extra data --extra transformers --excludes images/data-excludes.in "$@"
lock training --extra data --extra gpu --extra mcp "$@"
lock serving --extra gpu --extra mcp images/serving.in --overrides images/serving-overrides.in "$@"
uv pip compile pyproject.toml --output-file constraints.txt --quiet --no-annotate --universal \
    --python-version 3.11 --custom-compile-command images/lock.sh --extra dev "$@"
