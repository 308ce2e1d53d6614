#!/usr/bin/env bash
# The runs behind the first section of docs/performance.md. Keep the machine idle.
#
#     experiments/acceptance/figures.sh FOLDER [SPEC_BENCH_FILE HUMANEVAL_FILE]
#
# Without the files it takes every second prompt of each public set. It is safe to run again after a kill.
# The small files of each run are copied into the results folder beside this script.
set -euo pipefail
work=${1:?give a folder for the runs}
results=$(dirname "$0")/results
spec_bench=${2:-spec-bench} humaneval=${3:-humaneval} every=$(($# > 1 ? 1 : 2))
common=(--max-new-tokens 128 --drafters mtp,eagle,draft,draft-int8,lookup,mtp+lookup)

mtpsim sweep "${common[@]}" --prompts "$spec_bench" --every $every --depths 1-8 --out "$work/spec-bench"
mtpsim sweep "${common[@]}" --prompts "$humaneval" --every $every --depths 5 --out "$work/humaneval"
for name in spec-bench humaneval; do
  mkdir -p "$results/$name"
  cp "$work/$name"/{run,summary}.json "$results/$name"
done
python -m experiments.acceptance.new_text "$work/spec-bench" "$work/humaneval" > "$results/new_text.json"
cp "$work/spec-bench"/acceptance_length.png "$results/spec-bench"
