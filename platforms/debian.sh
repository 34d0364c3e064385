set -euo pipefail

from_debian() {
  if ! dpkg --status "$@" >/dev/null 2>&1; then
    local as_root=()
    [ "$EUID" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    DEBIAN_FRONTEND=noninteractive "${as_root[@]}" apt-get install -qq -y --no-install-recommends "$@"
  fi
}
