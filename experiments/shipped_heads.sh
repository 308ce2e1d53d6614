#!/usr/bin/env bash
# Train the two heads that ship in mtpsim/data/heads, into the folder given. Safe to run again after a kill.
set -euo pipefail
out=${1:?give a folder for the heads}
for kind in mtp eagle; do
  mtpsim train --drafter "$kind" --tokens 800000 --epochs 4 --out "$out/first-$kind"
  mtpsim train --from "$out/first-$kind" --seed 2 --mix math=80,function=12 --tokens 1200000 --epochs 4 --out "$out/$kind"
done
