"""Adapts what the reference takes from the source, as an extension of Griffe."""

import re

import griffe


class ForTheSite(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Markdown would take an example's `>>>` for a quotation."""
        if obj.docstring:
            example = r"(?m)^>>> .*(?:\n.+)*"
            obj.docstring.value = re.sub(example, r"\n```pycon\n\g<0>\n```", obj.docstring.value)

    def on_function_instance(self, *, func, **_):
        public = (parameter for parameter in func.parameters if not parameter.name.startswith("_"))
        func.parameters = griffe.Parameters(*public)
