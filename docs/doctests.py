"""Shows the docstrings' examples as code. Markdown would take their `>>>` for quotations."""

import re

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            example = r"(?m)^>>> .*(?:\n.+)*"
            obj.docstring.value = re.sub(example, r"\n```pycon\n\g<0>\n```", obj.docstring.value)
