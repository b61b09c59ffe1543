# shellcheck shell=sh
# bounded SECONDS BYTES COMMAND: runs COMMAND for at most SECONDS, and prints the first BYTES of its output. Standard
# error gets only its exit status, and the number of bytes that were left out.
bounded() {
  {
    (umask 022 && exec timeout -k 2 "$1" sh -c "$3") </dev/null 2>&1 3>&-
    echo "status $?" >&3
  } 3>&2 2>/dev/null |
    # A daemon that the command leaves behind may hold the pipe for ever.
    timeout $(($1 + 4)) cat |
    {
      head -c "$2"
      echo "omitted $(wc -c)" >&2
    }
}
