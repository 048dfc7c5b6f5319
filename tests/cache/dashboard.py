"""Checks the Grafana dashboard's queries against what a server really reports."""

import json
import re

import promql_parser as promql

from tests.reference_data import ROOT

_ADDED_BY_PROMETHEUS = ("job", "instance")
_VARIABLES = {"$__rate_interval": "1m", "$__range": "6h", "$job": ".*", "$instance": ".*"}


def assert_dashboard_fits(samples):
    """Each query parses, and each name, label and value in it is there. No metric is left out."""
    dashboard = json.loads((ROOT / "examples" / "cache_dashboard.json").read_text())
    shown = set()
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        labels = _labels(_parse(target["expr"]), samples, shown)
        assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) == labels, target
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert label in _labels(_parse(selector), samples, shown)
    assert shown == {s.name for s in samples if s.name.endswith(("_total", "_bucket"))}


def _parse(query):
    return promql.parse(re.sub(r"\$\w+", lambda name: _VARIABLES[name[0]], query))


def _labels(node, samples, shown):
    """The labels of an expression's result."""
    match node:
        case promql.NumberLiteral():
            return set()
        case promql.BinaryExpr():
            return _labels(node.lhs, samples, shown) | _labels(node.rhs, samples, shown)
        case promql.MatrixSelector():
            return _labels(node.vector_selector, samples, shown)
        case promql.Call():
            labels = _labels(node.args[-1], samples, shown)
            if node.func.name == "histogram_quantile":
                labels.remove("le")
            return labels
        case promql.AggregateExpr():
            kept = set(node.modifier.labels if node.modifier else ())
            assert kept <= _labels(node.expr, samples, shown), node
            return kept
    series = [sample.labels for sample in samples if sample.name == node.name]
    assert series, f"no series is called {node.name}"
    shown.add(node.name)
    for matcher in node.matchers.matchers:
        if matcher.name not in _ADDED_BY_PROMETHEUS:
            assert set(matcher.value.split("|")) <= {each[matcher.name] for each in series}, node
    return {*series[0], *_ADDED_BY_PROMETHEUS}
