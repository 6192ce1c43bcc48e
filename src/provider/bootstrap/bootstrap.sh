# shellcheck shell=sh disable=SC2154,SC2034
# The pod's first process. It exits only when it is told to: a cloud restarts an exited container, and keeps billing.
# mod.rs fills in the words between @ signs, drops comment lines, and puts the cloud's own prelude first. That sets
# pod_id, api_url, api_key, receiver_token and the two receivers, and defines end_pod and start_agent.

has() { command -v "$1" >/dev/null 2>&1; }

# Tools are looked for at each use, since the job may install one.
call_api() {
  url=$api_url$2
  auth="Authorization: Bearer $api_key"
  json='Content-Type: application/json'
  { has curl && curl -fsS -m 5 -A gpudeploy -X "$1" -H "$auth" ${3:+-H "$json" -d "$3"} "$url"; } ||
    { has wget && wget -q -T 5 -t 1 -O - -U gpudeploy --method="$1" --header="$auth" ${3:+--header="$json" --body-data="$3"} "$url"; } ||
    { has python3 && KEY=$api_key python3 -c 'import os, sys, urllib.request as web
method, url, body = sys.argv[1:]
headers = {"Authorization": "Bearer " + os.environ["KEY"], "User-Agent": "gpudeploy", "Content-Type": "application/json"}
web.urlopen(web.Request(url, body.encode() or None, headers, method=method), timeout=5)' "$1" "$url" "$3"; }
}

# Terminates the pod at its deadline, as a backup for the agent. The agent writes the file `deadline` once a client
# has sent it one.
timer() {
  due=$GPUDEPLOY_BOOT_DEADLINE
  now=$(date +%s)
  # After a restart that wiped the disk there is nothing left to run; a client gets two minutes to see that.
  if [ "$now" -ge "$due" ]; then due=$((now + 120)); fi
  if [ "$due" -gt "$GPUDEPLOY_DEADLINE" ]; then due=$GPUDEPLOY_DEADLINE; fi
  while :; do
    if [ -s "$dir/deadline" ]; then read -r due <"$dir/deadline"; fi
    if [ "$(date +%s)" -ge "$due" ]; then
      end_pod >/dev/null 2>&1
      sleep 2
    fi
    sleep 1
  done
}

fatal() {
  echo "gpudeploy: fatal: $1"
  while :; do sleep 60; done
}

dir=
errors=
# shellcheck disable=SC2043
for base in @FOLDERS@; do
  [ -n "$base" ] || continue
  try=$base/gpudeploy-$pod_id
  if why=$({ mkdir -p "$try" && echo '#!/bin/sh' >"$try/test" && chmod +x "$try/test" && "$try/test"; } 2>&1); then
    dir=$try
    break
  fi
  errors="$errors $base (${why##*: })"
done
timer &
echo 'gpudeploy: waiting for the agent'
for tool in mkdir chmod tar gzip sha256sum; do has $tool || fatal "it has no $tool"; done
# A failed redirection of `:` would exit the shell, and one of `true` does not.
{ [ -n "$dir" ] && cd "$dir" && true >chosen; } || fatal "no folder is both writable and executable:$errors"

# Each receiver exits once the file `bundle` exists. An upload through exec also creates that file.
receive() {
  until [ -e "$GPUDEPLOY_AGENT_SHA256" ]; do
    if ! (
      GPUDEPLOY_TOKEN_SHA256=$receiver_token
      { has perl && perl -e "$perl_receiver"; } || { has python3 && python3 -c "$python_receiver"; }
    ); then
      [ -n "$told" ] || echo 'gpudeploy: no perl or python3 can receive the agent'
      told=1
      sleep 1
    fi
    if [ -e bundle ]; then
      if [ "$(sha256sum <bundle)" = "$GPUDEPLOY_AGENT_SHA256  -" ]; then
        why=$({ tar -xozf bundle && true >"$GPUDEPLOY_AGENT_SHA256"; } 2>&1) || fatal "$why"
      else
        echo 'gpudeploy: the agent arrived damaged'
      fi
      rm -f bundle
    fi
  done
}

told=
receive
set -- "$dir/gpudeploy"
if ! why=$("$@" --version 2>&1); then
  [ -n "$GPUDEPLOY_LIBC_SIZE" ] || fatal "$why"
  GPUDEPLOY_AGENT_SHA256=$GPUDEPLOY_LIBC_SHA256
  export GPUDEPLOY_AGENT_SIZE="$GPUDEPLOY_LIBC_SIZE"
  true >wants-libc
  receive
  export GPUDEPLOY_OWN_LIBC="$dir"
  set -- "$dir/lib/ld-linux-x86-64.so.2" --library-path "$dir/lib" "$@"
  why=$("$@" --version 2>&1) || fatal "$why"
fi
# The first process of a container ignores SIGTERM unless it has a trap. The agent lets the job save, and then exits.
trap 'kill "$!"; wait "$!"; exit' TERM
while :; do
  start_agent "$@"
  wait "$!"
  # `selftest` asks for this exit, to see what a restart does to the disk.
  if [ -e exit-once ]; then rm exit-once && exit; fi
  sleep 1
done
