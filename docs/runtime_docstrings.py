"""A Griffe extension for the API page: it takes the docstrings that `@public` fills in at import.

`force_inspection` cannot do this, because `@public` also changes a class's module.
"""

import griffe


class RuntimeDocstrings(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, loader: griffe.GriffeLoader, **_: object) -> None:
        if not any(str(decorator.value) == "public" for decorator in cls.decorators):
            return
        for member in (cls, *cls.functions.values()):
            if not member.name.startswith("_"):
                member.docstring = griffe.Docstring(
                    griffe.dynamic_import(member.path).__doc__,
                    parent=member,
                    parser=loader.docstring_parser,
                    parser_options=loader.docstring_options,
                )
