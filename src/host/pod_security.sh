# shellcheck shell=sh
# Has the API judge pods' templates by Pod Security; read.sh comes first.

# post PATH CURL-OPTION...: sends the JSON on standard input.
post() { ask_api_server "$@" --max-time 20 --header 'Content-Type: application/json' --data-binary @-; }

# Reads a PodTemplate from each line of standard input, and prints the answer to a dry run of its creation. The API judges
# a template only in a namespace that has the level's label, so an empty one exists for as long as this takes.
judge_templates() (
  namespace=kpush-dry-run-$(head -c 8 /proc/sys/kernel/random/uuid)
  trap 'ask_api_server "/api/v1/namespaces/$namespace" --request DELETE --output /dev/null </dev/null' EXIT
  trap 'exit 1' HUP INT PIPE TERM
  printf '{"metadata":{"name":"%s","labels":{"pod-security.kubernetes.io/warn":"restricted"}}}' "$namespace" |
    post /api/v1/namespaces --fail --output /dev/null || exit
  while IFS= read -r template; do
    section answer
    printf %s "$template" | post "/api/v1/namespaces/$namespace/podtemplates?dryRun=All" --include || exit
  done
)
