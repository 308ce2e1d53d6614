#!/usr/bin/env bash
# Train mtp and eagle for the default target, into the folder given. Safe to run again after a kill.
#
#   shipped_heads.sh FOLDER DOCUMENTS [LAST]
#
# experiments/heads/documents.py gathers the documents. Each stage ends in finished heads, and is named after the millions of
# tokens that they have had by then. A stage whose heads are in place is not run. LAST is one of $stages.
# The default, 17m, gives the heads in mtpsim/data/heads. On two cores, that takes more than a day.
set -euo pipefail
out=${1:?give a folder for the heads} documents=${2:?give the folder that experiments/heads/documents.py wrote} last=${3:-17m}
stages="2m 4m 5m 7m 11m 16m 17m"
[[ $last =~ ^(${stages// /|})$ ]] || { echo "error: there is no stage $last; give one of $stages" >&2; exit 1; }

stage() {
  local name=$1
  shift
  [ -f "$out/$name/mtp/head.json" ] && [ -f "$out/$name/eagle/head.json" ] ||
    mtpsim train --drafter mtp,eagle --epochs 4 --out "$out/$name" "$@"
  [ "$name" != "$last" ] || exit 0
}

[ -d "$out/2m" ] || stage first --tokens 800000 --mix language=0
stage 2m --from "$out/first" --seed 2 --tokens 1200000 --mix math=80,function=12,language=0

broad=(--seed 3 --text "$documents" --mix chat=20,fact=8,code=10,function=12,math=34,translation=4,passage=5,language=4,document=16)
stage 4m --from "$out/2m" --tokens 2050000 "${broad[@]}"
stage 5m --from "$out/4m" --tokens 1000000 "${broad[@]}"
stage 7m --from "$out/5m" --tokens 1700000 "${broad[@]}"
stage 11m --from "$out/7m" --tokens 4100000 "${broad[@]}"
stage 16m --from "$out/11m" --tokens 5200000 "${broad[@]}"
stage 17m --from "$out/16m" --tokens 1050000 "${broad[@]}" --epochs 2 --loss acceptance --steps 5 --learning-rate 0.00015
