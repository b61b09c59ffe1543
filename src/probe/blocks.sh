# shellcheck shell=sh
# Reads a block in a shared file without sending it; read.sh comes first.

# show_block_digest PATH BEGIN END: lists the file, and hashes the lines from each BEGIN to the next END, with those two.
# If the file cannot be read, the digest is that of an empty line, which is no block's.
show_block_digest() {
  section digested-file
  stat -L -c '%f %U:%G %s %n' -- "$1" 2>/dev/null
  section block-digest
  { LC_ALL=C sed -n "/^$2\$/,/^$3\$/p" -- "$1" 2>/dev/null || echo; } | sha256sum
}
