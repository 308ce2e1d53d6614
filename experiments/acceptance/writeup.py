"""A worked writeup, through the public API alone: three figures and a LaTeX table from a saved sweep.

mtpsim sweep --drafters mtp,lookup --depths 1-8 --temperatures 0,1 --out runs/sweep
python -m experiments.acceptance.writeup runs/sweep paper
"""

from pathlib import Path

import matplotlib.pyplot as plt
import typer

import mtpsim

NAMES = {"mtp": "MTP head", "eagle": "EAGLE head", "draft": "Draft model", "lookup": "Prompt lookup"}


def main(folder: Path, out: Path) -> None:
    run = mtpsim.load_run(folder)
    summary = run.to_pandas()
    names = {drafter: name for drafter, name in NAMES.items() if drafter in set(summary.drafter)}
    mtpsim.write_report(run, out, names=names, figures=[])  # tables/table_results.tex, among others
    plt.rcParams.update({"font.family": "serif", "font.size": 9, "pdf.fonttype": 42, "lines.markersize": 4})

    figure, (left, right) = plt.subplots(1, 2, figsize=(6.5, 2.8), layout="constrained")
    mtpsim.plot(run, "headline", ax=(left, right), names=names, legend=False)
    left.set_title("(a) Tokens per pass", loc="left")
    right.set_title("(b) Speed", loc="left")
    figure.legend(*left.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(out / "figure_main.pdf")

    figure, axes = plt.subplots(figsize=(4.5, 3), layout="constrained")
    mtpsim.plot(run, "rounds", ax=axes, names=names, drafters=list(summary.drafter.unique()[1:3]), prompt=2)
    figure.savefig(out / "figure_rounds.pdf")

    axes = mtpsim.plot(run, "acceptance_length", names=names, theory=True, length="new-text")
    needed = mtpsim.theory(acceptance_length=4.5, at_depth=5)["alpha"]
    axes.set_title(f"A length of 4.5 at depth 5 would take an alpha of {needed:.2f}")
    axes.figure.savefig(out / "figure_theory.pdf")
    plt.close("all")

    print(summary.query("depth > 0").groupby(["drafter", "temperature"]).speedup.max().round(2).to_string())


if __name__ == "__main__":
    typer.run(main)
