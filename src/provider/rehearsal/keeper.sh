# shellcheck shell=sh
# Keeps one container running until stdin closes, and then removes it.
# Usage: keeper.sh ENGINE NAME LOG ARGUMENTS-OF-CREATE...
# stdin is a pipe from the simulator, so the container is removed even if the simulator is killed.
engine=$1
name=$2
log=$3
shift 3
exec >>"$log" 2>&1

remove() {
  kill "$restarts" 2>/dev/null
  # A removal can lose the race against a start.
  for _ in 1 2 3; do
    "$engine" rm --force --volumes "$name" >/dev/null 2>&1 && break
    sleep 1
  done
  exit
}
restarts=
trap remove HUP INT TERM

why=$("$engine" create --name "$name" "$@" 2>&1 >/dev/null </dev/null) || {
  echo "error creating container: $why"
  exit 1
}
# A cloud starts an exited container again.
while :; do
  "$engine" start --attach "$name" </dev/null
  # 125 means that podman itself failed. Report it in the words that Docker uses, which the client knows.
  if [ $? = 125 ]; then echo "error starting container: $(tail -n 1 "$log")"; fi
  sleep 1
done &
restarts=$!
read -r _
remove
