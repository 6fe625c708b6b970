"""How small a script gets, and in how many trials. Its library is `kernel`, which has the bug."""

import ast
import builtins
import contextlib
import io
import json
import os
import random
import sys
import textwrap
import traceback
import types
from dataclasses import replace
from unittest import mock

import pytest

from torchbisect.reduce import inlining, known
from torchbisect.reduce.cut import Subject, made, reach
from torchbisect.reduce.facts import Instrumented, Vocabulary, are_settings, words_in_code
from torchbisect.reduce.finishing import formatted, lines_of_code
from torchbisect.reduce.script import Script
from torchbisect.reduce.shrinker import PASSES, Shrinker
from torchbisect.reduce.tidy import Tidier
from torchbisect.reduce.tree import statements_by_line
from torchbisect_workers.inside import values


class KernelError(Exception):
    pass


def run(text, *, is_bad=False):
    """What it printed, and its exception."""

    def fuse(width, mode="plain"):
        if is_bad and mode == "tiled" and width % 2:
            raise KernelError
        return width

    out, kernel = io.StringIO(), types.SimpleNamespace(fuse=fuse)
    with mock.patch.dict(sys.modules, kernel=kernel), contextlib.redirect_stdout(out):
        try:
            exec(compile(text, "script", "exec"), {"__name__": "script"})
        except Exception as error:
            return out.getvalue(), error
    return out.getvalue(), None


def facts_of(script):
    instrumented, out = Instrumented(script.tree), os.memfd_create("events")
    with (
        mock.patch.object(builtins, values.NAME, values.Recorder(out, "-"), create=True),
        mock.patch.dict(sys.modules, torch=types.ModuleType("torch")),
        mock.patch.object(sys, "addaudithook"),  # it could never be taken out again
    ):
        run(instrumented.text)
    with open(out) as file:
        file.seek(0)
        return instrumented.facts([list(map(json.loads, file))])


def script_of(text):
    return Script(ast.parse(textwrap.dedent(text)))


def failing(script):
    _, error = run(script.text, is_bad=True)
    if not isinstance(error, KernelError) or run(script.text)[1]:
        return None
    by_line = statements_by_line(script.tree, script.text)
    frames = traceback.extract_tb(error.__traceback__)
    path = frozenset(by_line[frame.lineno] for frame in frames if frame.filename == "script")
    return replace(script, path=path)


def shrunk(text):
    script = failing(script_of(text))
    shrinker, trials = Shrinker(script, facts_of(script), Vocabulary(words_in_code(script.tree))), 0
    while (attempt := shrinker.next()) or shrinker.sweep_again():
        if attempt and (shown := failing(attempt.script)):
            shrinker.accepted(attempt, shown)
            shrinker.learn(facts_of(shown))
        elif attempt:
            shrinker.rejected(attempt)
        trials += bool(attempt)
    return formatted(shrinker.best.text), trials


TRAINER = """
    import dataclasses
    import logging
    import kernel

    @dataclasses.dataclass
    class Config:
        width: int = 7
        layers: int = 3
        mode: str = "tiled"
        resume: bool = False

    class Meter:
        def __init__(self):
            self.seen = []
        def add(self, value):
            self.seen.append(value)
        def mean(self):
            return sum(self.seen) / len(self.seen)

    class Layer:
        def __init__(self, config: Config, index: int):
            self.width, self.mode, self.index = config.width, config.mode, index
        def apply(self, x):
            if self.index < 0:
                raise ValueError("no such layer")
            return x + kernel.fuse(self.width, mode=self.mode)

    class Trainer:
        def __init__(self, config):
            self.layers = [Layer(config, index) for index in range(config.layers)]
            self.meter = Meter()
            if config.resume:
                self.load()
        def load(self):
            raise NotImplementedError
        def fit(self, steps):
            for step in range(steps):
                x = step
                for layer in self.layers:
                    x = layer.apply(x)
                self.meter.add(x)
                logging.debug("step %d", step)
            return self.meter.mean()

    def main():
        try:
            print(Trainer(Config()).fit(20))
        finally:
            print("done")

    main()
"""


def test_a_trainer_comes_down_to_the_call_that_fails():
    text, trials = shrunk(TRAINER)
    assert 'kernel.fuse(7, mode="tiled")' in text
    assert lines_of_code(text) <= 3 and trials <= 40


def test_one_needed_statement_among_many_is_found_in_few_trials():
    noise = [f"print({n})" for n in range(120)]
    noise.insert(77, "options.update(mode='tiled')")
    lines = ["import kernel", "options = {}", *noise, "kernel.fuse(3, **options)"]
    text, trials = shrunk("\n".join(lines))
    assert "print" not in text and trials <= 25


KEEPING_THE_MEANING = [
    TRAINER,
    """
    def clip(x, most=3):
        if x > most:
            return most
        if x < 0:
            return 0
        y = x * 2
        return y
    def outer(y):
        x = clip(y - 9)
        return x + y
    x = 1
    print(outer(10), x)
    """,
    """
    import contextlib
    @contextlib.contextmanager
    def section(name):
        print("in", name)
        try:
            yield
        finally:
            print("out")
    def double(x):
        return x + x
    total = 0
    for n in (1, 2):
        total += double(n)
    with section("last"):
        print(total, double(total))
    """,
    """
    class Counter:
        def __init__(self, start, step=2):
            self.count, self.step = start, step
        @property
        def next(self):
            return self.count + self.step
        def __call__(self, times):
            for _ in range(times):
                self.count = self.next
            return self.count
    step = 100
    counter = Counter(1)
    print(counter(3), counter.count, step)
    """,
    """
    class Section:
        def __init__(self, name):
            self.name = name
        def __enter__(self):
            print("in", self.name)
            return self
        def __exit__(self, *error):
            pass
    def shout(text, times=2):
        return "-".join([text.upper()] * times)
    with Section("one") as section:
        print(shout(section.name), max(len(shout("ab", times=3)), len(section.name)))
    """,
]


@pytest.mark.parametrize("text", KEEPING_THE_MEANING)
def test_inlining_and_dropping_what_never_ran_change_no_result(text):
    passes = (known.never_ran, inlining.inline_functions, inlining.inline_contexts)
    passes += (inlining.dissolve_classes, inlining.inline_variables, inlining.own_names)
    script, cuts_made = script_of(text), 0
    expected = run(script.text)
    while True:
        facts = facts_of(script)
        subject = Subject(script, facts, Vocabulary(()), keeps_numbers=False)
        cuts = [cut for each in passes for cut in each(subject)]
        results = [made(script, [cut], Tidier(script, facts), keeps_calls=True) for cut in cuts]
        for result in filter(None, results):
            assert run(result.text) == expected, result.text
        if not any(results):
            break
        script, cuts_made = next(filter(None, results)), cuts_made + 1
    assert cuts_made >= 2


@pytest.mark.parametrize("seed", range(6, 15))
def test_any_cuts_that_may_go_together_give_python_or_nothing(seed):
    chooser = random.Random(seed)
    script, scripts = script_of(KEEPING_THE_MEANING[seed % len(KEEPING_THE_MEANING)]), 0
    facts, vocabulary = facts_of(script), Vocabulary(words_in_code(script.tree))
    for _ in range(15):
        subject = Subject(script, facts, vocabulary, keeps_numbers=False)
        cuts, group, reached = [cut for each in PASSES for cut in each(subject)], [], set()
        for cut in chooser.sample(cuts, min(len(cuts), chooser.choice([1, 3, 30]))):
            if reached.isdisjoint(own := reach(cut, script)) and not cut.last:
                group, reached = [*group, cut], reached | own
        result = made(script, group, Tidier(script, facts), keeps_calls=chooser.random() < 0.3)
        if result:
            compile(result.text, "script", "exec")
            scripts += 1
            script = result if result.size > 0.8 * script.size else script
    assert scripts


@pytest.mark.parametrize(
    ("value", "literal"),
    [
        ("tiled", "'tiled'"),
        ("Alice", None),
        ((3, 3), "(3, 3)"),
        ((54, 120, 80), None),
        ([101, 2054, 2003], None),
        ((51.5, 0.12), None),
        (0.123456789, "0.123"),
        (4111111111111111, None),
        ({"tiled": 3}, "{'tiled': 3}"),
        ({"Alice": 3}, None),
    ],
)
def test_only_what_the_code_or_its_settings_say_becomes_a_literal(value, literal):
    source = values.Describer().value(value).source
    assert "Alice" not in source
    found = Vocabulary(["tiled", "3"]).literal(source)
    assert (found and ast.unparse(found)) == literal


def test_text_from_the_data_becomes_made_up_words_that_are_alike_where_it_was():
    source = values.Describer().value({"tiled": ["Alice", "Bob", "Alice"]}).source
    [words] = ast.literal_eval(Vocabulary(["tiled"]).lenient(source)).values()
    assert words[0] == words[2] != words[1] and all(word.startswith("text") for word in words)


def test_a_file_of_records_holds_no_settings():
    assert are_settings({"model": {"dim": 16, "betas": [0.9, 0.95]}})
    assert not are_settings({"rows": [{"name": "Alice"}]})
    assert not are_settings([["Alice", 3]])


@pytest.mark.parametrize(
    ("own", "is_proposed"), [("", True), ("def int(text): return ord(text) - 48", False)]
)
def test_a_builtins_result_is_a_known_value_in_the_failing_statement_too(own, is_proposed):
    text = f"import kernel\n{own}\nfor row in ['7']:\n    kernel.fuse(int(row), mode='tiled')"
    script = failing(script_of(text))
    subject = Subject(script, facts_of(script), Vocabulary(words_in_code(script.tree)), False)
    replaced = {ast.unparse(script.by_id[cut.target]) for cut in known.known_values(subject)}
    assert ("int(row)" in replaced) == is_proposed
