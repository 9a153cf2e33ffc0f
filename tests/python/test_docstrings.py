"""The public API's docstrings: they are complete, and their examples run."""

import doctest
import inspect
import re

import pytest

import recombo
from recombo import nn

# Users get these from `recombo.load`, and do not construct them.
LOADED = [recombo.Predictor, recombo.OutcomePredictor]
# Only other packages of recombo call these, and mkdocs.yml hides them.
INTERNAL = ["imagine_like", "point_predictions", "extra_repr"]
PUBLIC = [getattr(recombo, name) for name in recombo.__all__]
PUBLIC += [getattr(nn, name) for name in nn.__all__ if name != "SearchResult"]
each_public_name = pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)


def with_methods(public):
    """A function, or a class and then the public methods that recombo defines for it."""
    members = vars(public).values() if inspect.isclass(public) else []
    return [public] + [
        member
        for member in members
        if inspect.isfunction(member)
        and member.__module__.startswith("recombo")
        and not member.__name__.startswith("_")
        and member.__name__ not in INTERNAL
    ]


def sections_of(documented):
    _, *parts = re.split(r"^(\w+)\n-+$", inspect.getdoc(documented), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@each_public_name
def test_every_docstring_has_its_parameters_its_return_value_and_an_example(public):
    for documented in with_methods(public):
        assert documented.__doc__ and not re.search(r"^ *\$\w+$", documented.__doc__, re.M)
        # As in PyTorch, a module's own docstring has the parameters and the example.
        if documented is not public and documented.__module__.startswith("recombo.nn"):
            continue
        sections = sections_of(documented)
        assert ">>>" in sections["Examples"], documented
        if documented in (*LOADED, recombo.RecomboError):
            continue
        signature = inspect.signature(documented)
        names = re.findall(r"^(\w+) : ", sections["Parameters"], re.M)
        assert names == [name for name in signature.parameters if name != "self"], documented
        assert ("Returns" in sections) == (signature.return_annotation is not None), documented


def test_the_result_of_a_search_describes_its_fields():
    names = re.findall(r"^(\w+) : ", sections_of(nn.SearchResult)["Attributes"], re.M)
    assert names == list(inspect.signature(nn.SearchResult).parameters)


@each_public_name
def test_the_examples_give_what_they_show(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "\n\n".join(map(inspect.getdoc, with_methods(public)))
    examples = doctest.DocTestParser().get_doctest(text, {}, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(examples)
    assert attempted and not failed
