# shellcheck shell=sh
# Lists objects on a master; read.sh comes first.

# list_kind NUMBER KIND ARGUMENT...: lists objects of one kind. A kind that the API does not serve counts as empty, and
# any other error fails, although kubectl prints an empty list then too. kubectl also calls a kind unknown when
# discovery failed, so that case is ruled out first.
list_kind() {
  section "list-$1"
  shift
  { said=$(kube --request-timeout 20s get "$@" 2>&1 >&3); } 3>&1 && return
  case $said in
    *"resource list for ${1#*.}/"* | *'API group list'*) ;;
    *"doesn't have a resource type"* | *'(NotFound)'*) check_api_server /healthz >&2 && return ;;
  esac
  printf '%s\n' "$said" >&2
  return 1
}
