# Finds or creates a Python, and runs install.py with it. $GPUDEPLOY_VENV is already first on the PATH.
# Takes $mode, $installs, $options and $installer, and for a conda environment $conda_file.
set -e
: "${mode:?}" "${options:?}" "${installer:?}" "${GPUDEPLOY_VENV:?}"
# A simulated pod shares this machine's own system, unless it is in a container.
if [ -n "${GPUDEPLOY_SIMULATED_POD:-}" ] && [ -z "${GPUDEPLOY_SIMULATED_IMAGE:-}" ]; then
  mode=rehearsal
fi
if [ "$mode" = image ] && [ "${installs:-}" = false ]; then
  exit 0
fi

# Runs in /, where pyenv finds no .python-version. Prints the real path, because pyenv's shims write to their own folder.
find_python() (
  cd /
  PATH=${PATH#"$GPUDEPLOY_VENV/bin:"}
  python3 -c 'import sys; assert sys.version_info >= (3, 7); print(sys.executable)' 2>/dev/null || true
)

create_conda_environment() {
  tool=$(command -v micromamba || command -v mamba || command -v conda || echo "${CONDA_EXE:-}")
  if [ -z "$tool" ] && [ -f .gpudeploy/micromamba ]; then
    tool=$PWD/.gpudeploy/micromamba
    chmod +x "$tool"
  elif [ -z "$tool" ]; then
    echo "error: there is no micromamba or conda on the pod" >&2
    exit 1
  fi
  file=$GPUDEPLOY_VENV.yml
  if [ -d "$GPUDEPLOY_VENV/conda-meta" ] && [ "$(cat "$file.done" 2>/dev/null)" = "$conda_file" ]; then
    return
  fi
  rm -rf "$GPUDEPLOY_VENV" "$file.done"
  printf '%s\n' "$conda_file" >"$file"
  if [ "$mode" = rehearsal ]; then
    export MAMBA_ROOT_PREFIX="$GPUDEPLOY_VENV-conda" CONDA_PKGS_DIRS="$GPUDEPLOY_VENV-conda/pkgs"
  fi
  # Unlike pip and uv, micromamba does not read this variable.
  if [ -n "${SSL_CERT_FILE:-}" ]; then
    export CONDA_SSL_VERIFY="${CONDA_SSL_VERIFY:-$SSL_CERT_FILE}"
    export MAMBA_SSL_VERIFY="${MAMBA_SSL_VERIFY:-$CONDA_SSL_VERIFY}"
  fi
  case $tool in
    *micromamba) "$tool" create --yes --prefix "$GPUDEPLOY_VENV" --file "$file" ;;
    *) CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$tool" env create --prefix "$GPUDEPLOY_VENV" --file "$file" ;;
  esac
  [ -e "$GPUDEPLOY_VENV/bin/micromamba" ] || [ "${tool##*/}" != micromamba ] ||
    { mkdir -p "$GPUDEPLOY_VENV/bin" && cp "$tool" "$GPUDEPLOY_VENV/bin"; }
  mv "$file" "$file.done"
}

python=$(find_python)
if [ -n "${conda_file:-}" ]; then
  create_conda_environment
  python=${python:-$GPUDEPLOY_VENV/bin/python}
  if [ ! -x "$python" ]; then
    : >"$GPUDEPLOY_VENV/gpudeploy-activation.sh"
    exit 0
  fi
elif [ -z "$python" ] && command -v uv >/dev/null; then
  uv venv --quiet --allow-existing --no-project "$GPUDEPLOY_VENV-base"
  python=$GPUDEPLOY_VENV-base/bin/python
  mode=shared
elif [ -z "$python" ] && [ "$mode" = image ] && command -v apt-get >/dev/null; then
  echo "the image has no Python, so apt-get installs one" >&2
  apt-get -qq update || true
  DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends \
    python3 python3-pip python-is-python3 ca-certificates >/dev/null
  python=$(find_python)
fi
if [ -z "$python" ]; then
  echo "error: there is neither uv nor Python 3.7 or later on the pod" >&2
  exit 1
fi
# Not from the job's folder, whose modules could hide standard ones.
export GPUDEPLOY_JOB_FOLDER="$PWD"
cd /
exec "$python" -c "$installer" "$mode" "$options"
