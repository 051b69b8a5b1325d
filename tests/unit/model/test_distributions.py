"""Distributions are parsed and drawn from."""

import math
import statistics

import pytest

from gpuhop.model import distributions


def drawn(text, count=2000):
    return [distributions.draw(distributions.parse(text), 7, sample, "x") for sample in range(count)]


def test_each_distribution_has_its_shape():
    assert set(drawn("randint(-1, 2)")) == {"-1", "0", "1", "2"}
    assert set(drawn(r"choice(adam, [1,2], a\,b, 0..3, f(x))")) == {"adam", "[1,2]", "a,b", "0..3", "f(x)"}
    assert statistics.quantiles(map(float, drawn("uniform(2,6)"))) == pytest.approx([3, 4, 5], abs=0.15)
    powers = [math.log10(float(text)) for text in drawn("loguniform(1e-5,1e-1)")]
    assert statistics.quantiles(powers) == pytest.approx([-4, -3, -2], abs=0.15)


def test_values_are_short_but_a_narrow_range_keeps_them_apart():
    assert max(map(len, drawn("uniform(0,1)"))) <= 11
    narrow = drawn("uniform(0.9999990,0.9999999)", 200)
    assert (len(set(narrow)), all(0.999999 <= float(text) <= 0.9999999 for text in narrow)) == (200, True)


def test_a_seed_gives_the_same_values_in_every_release():
    assert drawn("uniform(0,1)", 2) + drawn("choice(a,b,c,d,e)", 2) == ["0.778954", "0.336196", "d", "b"]


@pytest.mark.parametrize("text", ["1,2", "relu(x)", "uniform(0,1),uniform(2,3)", "uniform(0,1),5", None])
def test_plain_values_are_no_distribution(text):
    assert distributions.parse(text) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("uniform(1)", "two numbers"),
        ("uniform(2,1)", "less than"),
        ("uniform(0,inf)", "finite"),
        ("loguniform(-5,-1)", "above 0"),
        ("randint(0,1.5)", "whole"),
        ("uniform(0,1", "closing bracket"),
        ("choice()", "empty"),
        ("log_uniform(1,2)", "Did you mean 'loguniform'"),
    ],
)
def test_a_faulty_distribution_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        distributions.parse(text)
