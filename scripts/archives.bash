# Functions that scripts/image, scripts/release and scripts/notices source.

export LC_ALL=C
umask 022
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VERSION=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$ROOT/Cargo.toml")
EPOCH=${SOURCE_DATE_EPOCH:-0}

say() { echo "${0##*/}: $*" >&2; }
fail() { say "$@"; exit 1; }
usage_error() { say "$*; see --help"; exit 2; }

# Prints the comment at the top of the script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

need() {
  local program
  for program; do command -v "$program" >/dev/null || fail "there is no $program on PATH; install it"; done
}

# Parses the command line. For each option, calls the script's `read_option` with the remaining arguments.
read_options() {
  local words_used
  while (($#)); do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    [[ $1 != -h && $1 != --help ]] || { usage; exit; }
    words_used=1
    read_option "$@" || usage_error "unknown option $1"
    shift $words_used
  done
}

# `read_option` calls this, with its own arguments, for an option that takes a value.
need_value() {
  [[ -n ${2-} && $2 != --* ]] || usage_error "$1 needs a value"
  words_used=2
}

# Prints a binary's architecture as OCI names it, from its ELF header.
architecture_of() {
  [[ -f $1 ]] || fail "there is no file $1"
  case $(od --address-radix=n --format=x1 --width=20 --read-bytes=20 -- "$1" | tr -d ' ') in
    7f454c46*3e00) echo amd64 ;;
    7f454c46*b700) echo arm64 ;;
    *) fail "$1 is not a Linux program for amd64 or arm64" ;;
  esac
}

is_dynamic() { [[ $(readelf --program-headers -- "$1") == *INTERP* ]]; }

# Takes a binary, the folders for programs and for shared data, and any options of scripts/notices.
add_binary_and_licences() {
  install -D -- "$1" "$2/nodegate"
  # Strip only a binary that has symbols, because this machine's strip may not support its architecture.
  if [[ $(readelf --sections -- "$1") == *.symtab* ]]; then strip "$2/nodegate"; fi
  install -D --mode=644 "$ROOT/LICENSE" "$3/doc/nodegate/LICENSE"
  "$ROOT/scripts/notices" --output "$3/doc/nodegate" "${@:4}"
}

# Takes a folder and names in it, and prints a tar archive that depends only on their names, contents and modes.
pack() {
  tar --create --directory "$1" --format=ustar --sort=name --mtime="@$EPOCH" --owner=0 --group=0 --numeric-owner \
    -- "${@:2}"
}

# Sets WORK to a temporary folder that is removed when the script ends.
make_work_folder() {
  WORK=$(mktemp --directory)
  trap 'rm -rf "$WORK"' EXIT
}

# Moves a finished file into place, so that a failure leaves the previous one whole.
move_into_place() {
  [[ ! -d $2 ]] || fail "$2 is a folder; name a file"
  mkdir -p -- "$(dirname -- "$2")"
  mv -- "$1" "$2.part"
  mv -- "$2.part" "$2"
}

[[ $EPOCH =~ ^[0-9]{1,10}$ ]] || fail "SOURCE_DATE_EPOCH must be seconds since 1970, not $EPOCH"
need tar gzip sha256sum jq readelf
