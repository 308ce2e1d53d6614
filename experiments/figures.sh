#!/usr/bin/env bash
# The runs behind docs/performance.md and the README's chart. Give a folder for them, and keep the machine idle.
# Safe to run again after a kill. The small files of each run are copied into experiments/results.
set -euo pipefail
work=${1:?give a folder for the runs}
results=$(dirname "$0")/results
# Further arguments replace the prompts: every tenth of Spec-Bench.
shift
(($#)) || set -- --prompts spec-bench --every 10

mtpsim sweep "$@" --max-new-tokens 128 --depths 1-8 --drafters mtp,eagle,draft,lookup,mtp+lookup --out "$work/spec-bench"
mtpsim compare "$@" --max-new-tokens 128 --depth 2 --drafters mtp --out "$work/mtp-depth-2"
for name in spec-bench mtp-depth-2; do
  mkdir -p "$results/$name"
  cp "$work/$name"/{run,summary}.json "$results/$name"
done
cp "$work/spec-bench"/{acceptance_length,speedup}.png "$results/spec-bench"
