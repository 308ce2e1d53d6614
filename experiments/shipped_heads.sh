#!/usr/bin/env bash
# Train the two heads that ship in mtpsim/data/heads, into the folder given. Safe to run again after a kill.
set -euo pipefail
for kind in mtp eagle; do
  mtpsim train --drafter "$kind" --tokens 800000 --epochs 4 --out "${1:?give a folder for the heads}/$kind"
done
