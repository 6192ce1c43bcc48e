# shellcheck shell=sh disable=SC2034
# Runpod's part of the bootstrap script.

pod_id=$RUNPOD_POD_ID
api_key=$RUNPOD_API_KEY
api_url=${GPUDEPLOY_RUNPOD_URL:-https://api.runpod.io}/v2/pods/$pod_id
receiver_token=$GPUDEPLOY_TOKEN_SHA256

# Taken out of the environment, so that the job does not inherit them.
perl_receiver=$GPUDEPLOY_PERL_RECEIVER
python_receiver=$GPUDEPLOY_PYTHON_RECEIVER
unset GPUDEPLOY_PERL_RECEIVER GPUDEPLOY_PYTHON_RECEIVER

end_pod() {
  call_api DELETE '' '' || call_api POST /action '{"action":"stop"}' ||
    runpodctl pod delete "$pod_id" || runpodctl remove pod "$pod_id" ||
    runpodctl pod stop "$pod_id" || runpodctl stop pod "$pod_id"
}

start_agent() { "$@" internal agent & }
