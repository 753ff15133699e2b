"""A framework that copies a method, or takes it apart, still has a protected one."""

import copy
import functools
import pickle

import pytest

import trueact
from trueact import verified

paid = []


class Till:
    trueact_id = "till"

    @verified
    def decorated(self, order):
        paid.append(order)

    @verified
    @classmethod
    def over_classmethod(cls, order):
        paid.append(order)

    @classmethod
    @verified
    def under_classmethod(cls, order):
        paid.append(order)

    def bare(self, order):
        paid.append(order)

    renamed = verified(bare)

    def bound_first(self, order):
        paid.append(order)


def pickled(method):
    return pickle.loads(pickle.dumps(method))


def pays_once(*methods):
    paid.clear()
    with trueact.run():
        for method in methods:
            method("a")
    return paid == ["a"]


@pytest.mark.parametrize(
    "name", ["decorated", "over_classmethod", "under_classmethod", "renamed", "bound_first"]
)
def test_a_method_that_is_bound_again(name):
    method = getattr(Till(), name)
    method = verified(method) if name == "bound_first" else method
    assert method.__func__ is method.__func__  # A weak reference to it must last.
    as_a_langgraph_task = functools.partial(method.__func__, method.__self__)
    as_in_an_adk_clone = method.__func__.__get__(method.__self__)
    assert pays_once(method, as_a_langgraph_task, as_in_an_adk_clone)


@pytest.mark.parametrize("copier", [copy.deepcopy, pickled])
def test_a_method_that_has_another_name_than_its_function(copier):
    unbound = functools.partial(copier(Till.renamed), Till())
    assert pays_once(Till().renamed, copier(Till().renamed), unbound)
