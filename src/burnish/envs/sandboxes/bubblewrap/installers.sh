#!/bin/bash
# Stands in for package managers. It installs nothing, and fails unless the host has what is asked.

name=${0##*/}
PATH=${PATH//"${0%/*}:"/}

case $name in
  python) exec "$(command -v python || command -v python3 || echo python)" "$@" ;;
  pip | pip3) PIP_NO_INDEX=1 PIP_BREAK_SYSTEM_PACKAGES=1 exec python3 -m pip "$@" ;;
esac

has() {
  case $1 in
    build-essential | build-base) has gcc && has make ;;
    coreutils | findutils | diffutils | util-linux | ca-certificates | tzdata) true ;;
    procps) has ps ;;
    nodejs) has node ;;
    *) command -v "$1" >/dev/null || [[ -d /usr/share/doc/$1 || -d /usr/share/licenses/$1 ]] ;;
  esac
}

action= missing=()
while (($#)); do
  case $1 in
    -o | -t | --option | --target-release | --virtual) shift ;;
    -*) ;;
    *) if [[ -z $action ]]; then action=$1; elif ! has "${1%%=*}"; then missing+=("$1"); fi ;;
  esac
  shift
done

case $action in
  update | upgrade | clean | autoclean | autoremove | makecache | purge | remove | del) ;;
  install | add)
    if ((${#missing[@]})); then
      echo "$name: nothing can be installed here, and the host lacks: ${missing[*]}" >&2
      exit 100
    fi
    ;;
  *) echo "$name $action is not available here" >&2; exit 100 ;;
esac
