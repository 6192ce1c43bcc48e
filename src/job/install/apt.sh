# Installs system packages. The arguments are the mode, which is `image` on a pod, and then the packages' names.
# In any other mode the system is the user's own, so this only warns of the packages that are missing.
mode=$1
shift
missing=
for name; do
  # shellcheck disable=SC2016
  [ "$(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null)" = installed ] || missing="$missing $name"
done
[ -n "$missing" ] || exit 0
if [ "$mode" != image ]; then
  echo "gpudeploy warning: system packages are not installed on your own machines, and this one lacks:$missing" >&2
  exit 0
elif [ -n "${GPUDEPLOY_SIMULATED_POD:-}" ] && [ -z "${GPUDEPLOY_SIMULATED_IMAGE:-}" ]; then
  echo "gpudeploy warning: a rehearsal cannot install system packages, and this machine lacks:$missing; --rehearse-image installs them in a container" >&2
  exit 0
elif ! command -v apt-get >/dev/null; then
  echo "error: the image has no apt-get" >&2
  exit 1
fi
root="env"
[ "$(id -u)" = 0 ] || root="sudo -n env"
# One repository that does not answer fails the update, and the packages may be in another.
$root apt-get -q -o Acquire::Retries=3 update || true
# shellcheck disable=SC2086
exec $root DEBIAN_FRONTEND=noninteractive apt-get -q -o Acquire::Retries=3 install -y --no-install-recommends $missing
