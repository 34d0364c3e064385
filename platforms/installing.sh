# Sourced by each install script, which runs in the repository's root and fills the folder $1.
source platforms/debian.sh
home=$(realpath --canonicalize-missing "$1")
tools=$(dirname "$home")/tools

if ! command -v micromamba >/dev/null; then
  echo "This target takes its Python from conda-forge. Put micromamba on the PATH." >&2
  exit 1
fi

from_conda_forge() {
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

# Unlike pip, uv resolves for another system's markers.
from_pypi() {
  [ -x "$tools/bin/uv" ] || from_conda_forge "$tools" uv python=3.11
  UV_PYTHON=$tools/bin/python "$tools/bin/uv" pip install --quiet "$@"
}

rm -rf "$home"
mkdir -p "$home"
