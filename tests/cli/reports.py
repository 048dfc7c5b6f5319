"""Reads what the command writes."""

from html.parser import HTMLParser


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def not_ok(report):
    return {name: status for name, status in statuses(report).items() if status != "ok"}


def failures(report):
    return [name for name, status in statuses(report).items() if status == "failed"]


def check(report, name):
    (found,) = (check for check in report["checks"] if check["name"] == name)
    return found


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data

    def assert_inert(self):
        """It runs nothing and fetches nothing."""
        assert not {"script", "img", "link", "iframe", "b"} & set(self.tags)
        assert not [name for name in self.attributes if name.startswith(("on", "src", "href"))]
