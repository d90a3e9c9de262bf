#!/bin/sh
# Pins each image's Python packages in images/<name>.txt, and the checkout's in constraints.txt.
# It needs uv, and no GPU. Arguments go to uv: `images/lock.sh --upgrade` moves the pins.
set -eu
cd "$(dirname "$0")/.."

# The first task tries a recipe's environments and benchmarks, so even `data` needs their extras.
lock() {
    name=$1
    shift
    uv pip compile pyproject.toml --output-file "images/$name.txt" --quiet --no-annotate \
        --python-version 3.11 --python-platform x86_64-manylinux_2_36 \
        --custom-compile-command images/lock.sh \
        --extra cluster --extra data --extra eval --extra gym --extra mcp "$@"
}

lock data --extra transformers --excludes images/data-excludes.in "$@"
lock training --extra gpu "$@"
lock serving --extra gpu images/serving.in "$@"
uv pip compile pyproject.toml --output-file constraints.txt --quiet --no-annotate --universal \
    --python-version 3.11 --custom-compile-command images/lock.sh --extra dev --extra llama "$@"
