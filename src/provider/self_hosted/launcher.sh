#!/bin/sh
# Starts the gpudeploy beside this file, through the loader that came with it if this machine's is too old.
here=$(dirname "$(readlink -f "$0")")
unset GPUDEPLOY_OWN_LIBC
if "$here/gpudeploy" --version >/dev/null 2>&1; then
  exec "$here/gpudeploy" "$@"
fi
export GPUDEPLOY_OWN_LIBC="$here"
exec "$here/lib/ld-linux-x86-64.so.2" --library-path "$here/lib" "$here/gpudeploy" "$@"
