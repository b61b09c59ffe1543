# shellcheck shell=sh
# Reads how etcd holds the Secrets, on a master; read.sh comes first.

# stale_secrets PREFIX: prints NAMESPACE/NAME for each Secret whose stored value does not begin with PREFIX. It fails
# unless it has seen as many values as etcd counts, so that a listing which broke off cannot pass for a clean one.
stale_secrets() {
  etcd_client --command-timeout 100s get --prefix /registry/secrets/ -w fields | LC_ALL=C awk -v prefix="\"$1" '
    $1 == "\"Key\"" { name = $3; sub("^\"/registry/secrets/", "", name); sub("\"$", "", name) }
    $1 == "\"Value\"" { seen++; if (index($3, prefix) != 1) print name }
    $1 == "\"Count\"" { count = $3 }
    END { exit !(count != "" && count + 0 == seen + 0) }'
}
