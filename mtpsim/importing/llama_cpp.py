"""llama.cpp's server log, and the report of its speculative examples."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from mtpsim.importing.figures import (
    NUMBER,
    BadLineError,
    Figures,
    Line,
    Setup,
    Stretch,
    blocks,
    is_falling,
    parsed,
    pooled,
    require_fit,
    with_undrafted_steps,
)
from mtpsim.results.records import ratio

REQUEST = re.compile(rf"\(\s*(\d+) accepted /\s*(\d+) generated\)(?:, mean (?:acceptance )?len(?:gth)? =\s*{NUMBER})?")
POSITIONS = re.compile(r"(?:acc per pos|acceptance rate per position) = \(([\d., ]*)\)")
THROUGHPUT = re.compile(
    rf"(?<!prompt )eval time =\s*{NUMBER} ms /\s*(\d+) (?:tokens|runs)|decoded\s+(\d+) tokens in\s+{NUMBER} seconds"
)
REPORT = re.compile(r"\b(n_draft|n_predict|n_drafted|n_accept)\s*= (\d+)\s*$")
START = re.compile(
    r"load_model: loading model '(?P<model>.*)'|loading draft model '(?P<head>.*)'"
    r"|adding speculative implementation '(?P<method>.*)'|common_specu\w*: - n_max=(?P<depth>\d+)"
)


def setup_in(line: Line, earlier: Setup) -> Setup | None:
    """A start takes several lines, of which the target's is the first. Only later builds tell the depth."""
    if not (start := START.search(line.text)):
        return None
    if start["model"] is not None:
        return Setup(start["model"])
    if start["depth"]:
        has_lookup = "ngram-" in (earlier.drafter or "")  # which drafts to a depth of its own
        return earlier._replace(depth=None if has_lookup else int(start["depth"]))
    parts = (start["method"], earlier.drafter, start["head"])
    return Setup(earlier.model, " ".join(filter(None, parts)) or None)


def read_log(lines: Sequence[Line], depth: int | None) -> list[Figures]:
    """A request's rates by position follow its counts, if the server is verbose enough to print them."""
    requests: list[Stretch] = []
    for line in lines:
        if "acc per pos" not in line.text:
            match = parsed(REQUEST, line)
            accepted = int(match[1])
            proposed = int(match[2])
            length = float(match[3] or "nan")
            require_fit(line, not proposed or (accepted <= proposed and not length < 1))
            requests.append(
                Stretch(accepted, proposed, accepted / (length - 1) if accepted and length > 1 else None, [])
            )
        if requests and ("acc per pos" in line.text or POSITIONS.search(line.text)):
            shares = [float(share) for share in re.findall(NUMBER, parsed(POSITIONS, line)[1])]
            latest = requests[-1]
            drafts = ratio(latest.accepted, latest.rounds)
            require_fit(line, is_falling(shares) and (drafts is None or abs(sum(shares) - drafts) < 0.02))
            requests[-1] = latest._replace(rounds=ratio(latest.accepted, sum(shares)), shares=shares)
    if not (requests := [request for request in requests if request.proposed]):
        return []
    method = f"{len(requests):,} of its lines, weighted by their counts; rounds are worked out from rounded figures"
    return [pooled(requests, max(len(request.shares) for request in requests) or None, method)]


def read_example(lines: Sequence[Line], depth: int | None) -> list[Figures]:
    """Each round emits one token beside its accepted drafts."""
    by_depth: dict[int, list[Stretch]] = defaultdict(list)
    for line, report in blocks(lines, REPORT):
        if report.keys() == {"n_predict"}:  # a setting, printed before the run
            continue
        if len(report) < 4:
            raise BadLineError(line, "starts a report that lacks some of its counts")
        drafts, emitted, proposed, accepted = (
            int(report[name]) for name in ("n_draft", "n_predict", "n_drafted", "n_accept")
        )
        require_fit(line, accepted <= proposed and (accepted < emitted or not proposed))
        by_depth[drafts] += [Stretch(accepted, proposed, emitted - accepted, [])] if proposed else []
    return [pooled(runs, drafts or None, "its counts, summed over runs") for drafts, runs in by_depth.items() if runs]


def with_speeds(figures: Figures, lines: Sequence[Line]) -> Figures:
    """The throughput is that of a request while it decodes. A server's lines also give each request's tokens."""
    matches = list(filter(None, (THROUGHPUT.search(line.text) for line in lines)))
    seconds = sum(float(match[1]) / 1000 if match[1] else float(match[4]) for match in matches)
    speed = ratio(sum(int(match[2] or match[3]) for match in matches), seconds) or None
    answers = [int(match[2]) for match in matches if match[0].endswith("tokens")]
    return replace(with_undrafted_steps(figures, sum(answers), len(answers)), tokens_per_second=speed)
