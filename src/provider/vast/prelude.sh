# shellcheck shell=sh disable=SC2034
# Vast's part of the bootstrap script. The receivers are its arguments, and the pod's own key is on stdin.

read -r api_key
exec </dev/null
pod_id=$CONTAINER_ID
api_url=${GPUDEPLOY_VAST_URL:-https://console.vast.ai}/api/v0/instances/$pod_id/
perl_receiver=$1
python_receiver=$2
# The receiver's port is not encrypted, so it gets no token: this is the hash of an empty one. Whatever it is sent,
# only the agent with the ordered hash is run.
receiver_token=e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855

end_pod() { call_api DELETE '' '{}'; }

start_agent() { printf '%s\n' "$api_key" | "$@" internal agent vast & }
