#!/bin/sh
# Answers requests, one at a time, until its input ends. A script and its input may hold secrets, so
# neither is written to a file or put on a command line. MARK is random for each request.
#
#   request   "MARK KNOWN SCRIPT-SIZE INPUT-SIZE\n", the script from its byte KNOWN on, its input
#   stdout    the script's output, "\036MARK STATUS\n", and at last "\036MARK idle\n"
#   stderr    the script's errors, "\036MARK ", and at last "\036MARK idle\n"
#
# A script's first KNOWN bytes are those of the longest script so far. Most scripts begin with the same functions.
# If INPUT-SIZE is "packed", the input is any number of "SIZE\n" and a gzip member of that size, and then "0\n".
#
# The braces keep the shell from running any of this if it did not arrive whole.
{
    export LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
    # Where /bin/sh is bash, an exported TMOUT would end the wait for the next request.
    unset TMOUT
    umask 077
    cd / || exit

    # `head -c` would copy as exactly, but in pieces of 8 kB, at twice the cost.
    kpush_copy() { dd bs=128K count="$1" iflag=count_bytes,fullblock status=none; }

    # Prints this request's input, and reads nothing of the next. `cat` takes what a gzip that failed has left.
    kpush_input() {
        if [ "$kpush_input_size" = packed ]; then
            while read -r kpush_size && [ "$kpush_size" != 0 ]; do kpush_copy "$kpush_size"; done | {
                gzip -d
                cat >/dev/null
            }
        else
            kpush_copy "$kpush_input_size"
        fi
    }

    kpush_answer() {
        (eval "$kpush_script")
        kpush_status=$?
        # Input that the script left unread would be taken for the next request.
        [ "$kpush_input_size" = 0 ] || cat >/dev/null
        printf '\036%s ' "$kpush_mark" >&2
        printf '\036%s %d\n' "$kpush_mark" "$kpush_status"
    }

    unset word size script kpush_script kpush_longest
    while read -r kpush_mark kpush_known kpush_script_size kpush_input_size; do
        kpush_script=$(printf "%.${kpush_known}s" "$kpush_longest" && exec head -c $((kpush_script_size - kpush_known)))
        [ "${#kpush_script}" = "$kpush_script_size" ] || exit
        [ "$kpush_script_size" -le "${#kpush_longest}" ] || kpush_longest=$kpush_script
        # Each script writes to pipes of its own. If it starts a daemon that keeps one open,
        # "idle" is never printed, and kpush moves to a new shell, where that daemon cannot write.
        {
            if [ "$kpush_input_size" = 0 ]; then
                kpush_answer </dev/null
            else
                kpush_input | kpush_answer
            fi 2>&1 >&3 3>&- | cat >&2
        } 3>&1 | cat
        printf '\036%s idle\n' "$kpush_mark" >&2
        printf '\036%s idle\n' "$kpush_mark"
    done
    exit
}
