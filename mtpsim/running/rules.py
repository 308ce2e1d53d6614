"""From --verify and --verify-option to the lossy rules of a run: one for each combination of the options' values."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from itertools import product
from typing import Any

import msgspec
import numpy as np

from mtpsim import registry
from mtpsim.drafters.user_identity import describe_drafter
from mtpsim.engine.lossy import LossyRule, Rule, thinking_tokens
from mtpsim.engine.lossy_rules import BuiltInRule
from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.running.plan import Method
from mtpsim.targets.model import Model
from mtpsim.user_code import load_class, option_value, split_option

RuleChoice = str | Rule | type[Rule]
RuleOptions = str | Sequence[str] | Mapping[str, Any]
Options = dict[str, Any]
MOST_RULES = 64


def choose_rules(choice: RuleChoice | None, options: RuleOptions | None, target: Model) -> list[LossyRule]:
    """There are none without a `choice`, as under a lossless rule."""
    if choice is None:
        return []
    thinking = thinking_tokens(target.tokenizer)
    rules: dict[str, LossyRule] = {}
    for given in _combinations(options):
        rule: Rule
        if isinstance(choice, str) and choice in registry.LOSSY_RULES:
            name = choice
            rule = _built_in(name, given).completed(can_think=thinking is not None)
            by_depth = rule.by_depth()
            every = asdict(rule)  # type: ignore[call-overload]
            fixed = {key: value for key, value in every.items() if key not in by_depth}
            identity = {"name": name, "options": fixed, **({"by_depth": by_depth} if by_depth else {})}
        else:
            rule = _of_a_user(choice, given)
            name = _name_of(rule)
            spelt = json.loads(json.dumps(_defaults(rule, is_made=rule is choice) | given, default=repr))
            identity = {"name": name, "options": spelt, "class": type(rule).__qualname__, **describe_drafter(rule)}
        label = " ".join([name, *(f"{key}={_spelt(value)}" for key, value in sorted(given.items()))])
        rules.setdefault(label, LossyRule(rule, name, label, identity, thinking))
    return list(rules.values())


def with_rules(methods: Sequence[Method], rules: Sequence[LossyRule]) -> list[Method]:
    """Each method that drafts is followed by itself under each rule."""
    every = []
    for method in methods:
        every.append(method)
        if method.drafter is not None and method.policy.depth:
            every += [method._replace(rule=rule) for rule in rules]
    built_in = [(method.rule.rule, method.settings) for method in every if method.rule]
    remarks = (rule.remark(settings) for rule, settings in built_in if isinstance(rule, BuiltInRule))
    for remark in dict.fromkeys(filter(None, remarks)):
        notice(remark)
    return every


def _combinations(options: RuleOptions | None) -> list[Options]:
    values: dict[str, list[Any]] = {}
    for key, given in _pairs(options):
        values.setdefault(key, []).extend(_values(given))
        if not values[key]:
            raise MtpsimError(f"--verify-option gives {key} no value; give one or more, such as {key}=0,0.5")
    if (count := np.prod([float(len(own)) for own in values.values()])) > MOST_RULES:
        raise MtpsimError(f"--verify-option has {count:,.0f} combinations, and the most is {MOST_RULES}; give fewer")
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


def _pairs(options: RuleOptions | None) -> Iterator[tuple[str, Any]]:
    if isinstance(options, Mapping):
        yield from options.items()
        return
    for entry in [options] if isinstance(options, str) else options or []:
        yield split_option(str(entry), "--verify-option", "delta=0.5")


def _values(given: Any) -> list[Any]:
    """A list is several values, and so is text with commas that is no JSON."""
    if isinstance(given, str):
        if not isinstance(whole := option_value(given), str) or whole != given:
            return whole if isinstance(whole, list) else [whole]
        parts = filter(None, map(str.strip, given.split(",")))
        return [float(part) if re.fullmatch(r"-?\.[0-9]+", part) else option_value(part) for part in parts]
    several = given if isinstance(given, list | tuple | range | np.ndarray) else [given]
    return [value.item() if isinstance(value, np.generic) else value for value in several]


def _spelt(value: Any) -> str:
    """1 and 1.0 are one setting."""
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, default=repr)


def _built_in(name: str, options: Options) -> BuiltInRule:
    rule_class = registry.load(registry.LOSSY_RULES, name)
    keys = [field.name for field in fields(rule_class)]
    if unknown := [key for key in options if key not in keys]:
        raise MtpsimError(f"--verify {name} takes no option {unknown[0]}; choose from {', '.join(keys)}")
    try:
        rule: BuiltInRule = msgspec.convert(options, rule_class)
    except msgspec.ValidationError as error:
        cause = first_line(error).replace("`", "").replace(" - at $.", ", for ")
        raise MtpsimError(f"--verify {name} cannot take that --verify-option: {cause}; see docs/lossy.md") from error
    return rule


def _of_a_user(choice: RuleChoice, options: Options) -> Rule:
    rule: object = load_class(choice) if isinstance(choice, str) else choice
    called = choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)
    if inspect.isclass(rule):
        try:
            rule = rule(**options)
        except Exception as error:
            raise MtpsimError(
                f"cannot make rule {called}: {type(error).__name__}: {first_line(error)}; "
                "mend the class, or give its arguments with --verify-option KEY=VALUE"
            ) from error
    elif options:
        raise MtpsimError(f"rule {called} is an object, which takes no options; give its class")
    if not isinstance(rule, Rule) or not callable(rule.accepts):
        raise MtpsimError(f"{called} is no rule; give it a method accepts(chain, at), as in docs/extending.md")
    return rule


def _defaults(rule: Rule, is_made: bool) -> Options:
    """The plain values of its class's arguments. An object that came ready made may hold them as attributes."""
    arguments = inspect.signature(type(rule).__init__).parameters
    absent = inspect.Parameter.empty
    values = {name: getattr(rule, name, absent) if is_made else one.default for name, one in arguments.items()}
    return {name: value for name, value in values.items() if isinstance(value, str | int | float | None)}


def _name_of(rule: Rule) -> str:
    name = getattr(rule, "name", type(rule).__name__)
    if not isinstance(name, str) or not name.strip() or name in (*registry.VERIFIERS, *registry.LOSSY_RULES):
        raise MtpsimError(f"rule {type(rule).__name__} has the name {name!r}; give it text that no built-in rule has")
    return name
