#!/bin/sh
# Turns the login user's shell into a root shell, which reads "SIZE\n" and a script of that size from the same input,
# and runs it. It reads no further, so kpush can send its first request without waiting for that script to start.
#
# The root shell greets with "\036kpush-root WORD\n", and with "\036kpush-root " on standard error. sudo can log a stream
# only by putting a pipe of its own in that stream's place, so WORD is "direct" if the root shell has sshd's own three
# streams, and "relayed" if not. That holds for every setting and plugin that makes sudo log.
#
# The braces make the shell read all of this before it runs any, so that what kpush sends
# next is left for sudo or for the root shell.
# shellcheck disable=SC2016 # The root shell expands what is in single quotes.
{
    # kpush recognises some of sudo's complaints, so they must be in English.
    export LC_ALL=C PATH="$PATH:/usr/local/bin:/usr/bin:/bin"
    greet='printf "\036kpush-root " >&2; printf "\036kpush-root %s\n" $word'
    start=$greet'; read -r size && script=$(command -p head -c "$size") && eval "$script"'
    if [ "$(id -u)" = 0 ]; then exec /bin/sh -c "word=direct; $start"; fi
    if ! command -v sudo >/dev/null; then
        echo kpush-no-sudo >&2
        exit 1
    fi
    streams='readlink -v /proc/$$/fd/0 /proc/$$/fd/1 /proc/$$/fd/2'
    before=$(eval "$streams") || exit
    compare='[ "$('$streams')" = "$1" ] && word=direct || word=relayed'
    exec sudo -S -p kpush-sudo-prompt /bin/sh -c "$compare; $start" kpush "$before"
}
