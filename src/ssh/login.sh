#!/bin/sh
# Turns the login user's shell into a root shell that reads commands from the same input.
#
# The braces make the shell read all of this before it runs any, so that what kpush sends
# next is left for sudo or for the root shell.
{
    # kpush recognises some of sudo's complaints, so they must be in English.
    export LC_ALL=C PATH="$PATH:/usr/local/bin:/usr/bin:/bin"
    root='printf "\036kpush-root\n"; exec /bin/sh'
    if [ "$(id -u)" = 0 ]; then
        eval "$root"
    fi
    if ! command -v sudo >/dev/null; then
        echo kpush-no-sudo >&2
        exit 1
    fi
    exec sudo -S -p kpush-sudo-prompt /bin/sh -c "$root"
}
