"""Two runs' recordings, to the place that is named. The recorder itself is in tests/release."""

import gzip
from itertools import count
from pathlib import Path

import pytest

from standins.tensors import Rank, columns, matrix, plus, times, written
from torchbisect.tensors.comparison import Runs, compare
from torchbisect.tensors.describing import compared_of, parting_of

DATA, HIDDEN, OUT, WRONG = (matrix(seed) for seed in range(4))
NAMES = ("up.weight", "down.weight", "head.weight")
WEIGHTS = {name: matrix(name) for name in NAMES}
GRADIENTS = {name: matrix(f"gradient {name}") for name in NAMES}
SPOILT = {"up.weight": WRONG}


def train(rank, steps=1, **changes):
    """A model of `up`, `down` and `head`. A change of the forward has a value for each call."""
    given = {"data": [DATA], "hidden": [HIDDEN], "down_in": None, "out": [OUT]} | changes
    weights = WEIGHTS | given.get("weights", {})
    for name, values in weights.items():
        rank.note("start", name, values)
    for step in range(1, steps + 1):
        for call, data in enumerate(given["data"]):
            noise, rank.noise = rank.noise, 0
            rank.edge("input", "", data, None, computed=False)
            rank.noise = noise
            rank.edge("output", "up", given["hidden"][call], **given.get("up", {}))
            rank.edge("input", "down", (given["down_in"] or given["hidden"])[call])
            rank.edge("output", "down", given["out"][call])
            rank.edge("input", "head", given["out"][call])
            rank.edge("output", "", given["out"][call], None)
        gradients = GRADIENTS | given.get("gradients", {})
        applied = gradients | given.get("applied", {})
        for kind, own in (("gradient", gradients), ("applied", applied)):
            for name in reversed(NAMES):
                rank.note(kind, name, own[name])
        rate = given.get("rates", {}).get(step, 0.1)
        weights = {name: plus(weights[name], GRADIENTS[name], -rate) for name in NAMES}
        for name, values in weights.items():
            rank.note("weight", name, values)
        rank.end_step()
    return rank


@pytest.fixture
def against(tmp_path):
    """Compares these ranks with one correct rank, whose rounding is of this size."""
    numbers = count()

    def log(*ranks, **options):
        return written(tmp_path / str(next(numbers)), *ranks, **options)

    def run(*ranks, noise=1e-6, steps=1, has_failed=False, **changes):
        good = log(train(Rank(), steps, **changes))
        nudged = [log(train(Rank(noise=noise * k), steps, **changes)) for k in (1, 1.1)]
        return compare(Runs(good, log(*ranks, has_failed=has_failed), nudged))

    run.log = log
    return run


def where(found):
    return found.place and parting_of(found.place, ("good", "bad")).where


def two(**changes):
    """Two ranks. Each change has a value for each."""
    return [train(Rank(n, 3e-7), **{k: v[n] for k, v in changes.items()}) for n in range(2)]


def by_rows(pick):
    halves = {"data": DATA, "hidden": HIDDEN, "out": OUT}
    return {name: [[pick(values, n)] for n in range(2)] for name, values in halves.items()}


HALVES = by_rows(lambda values, n: values[4 * n : 4 * n + 4])
STRIDED = by_rows(lambda values, n: values[n::2])
UNEVEN = by_rows(lambda values, n: values[3:] if n else values[:3])
LAYOUTS = {
    "copies": {},
    "halves of the batch": HALVES,
    "every other sample": STRIDED,
    "uneven batches": UNEVEN,
    "uneven columns": {"hidden": [[columns(HIDDEN, 0, 5)], [columns(HIDDEN, 5, 8)]]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shards_agree_with_the_whole_however_they_lie(against, layout):
    found = against(*two(**LAYOUTS[layout]))
    assert (where(found), found.left_out, found.tensors) == (None, {}, 12)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_ranks_wrong_output_is_named_in_any_layout(against, layout):
    outputs = LAYOUTS[layout].get("out", [[OUT], [OUT]])
    wrong = [plus(outputs[1][0], WRONG[: len(outputs[1][0])], 0.01)]
    found = against(*two(**LAYOUTS[layout] | {"out": [outputs[0], wrong]}, gradients=[SPOILT] * 2))
    assert where(found) == "step 1, in the forward of down"


def test_shards_that_fit_no_layout_are_left_out_if_the_gradients_agree(against):
    found = against(*two(hidden=[[WRONG[:5]], [DATA[:5]]]))
    assert (found.place, list(found.left_out["layout"])) == (None, ["up", "down"])


def test_a_module_that_is_fed_by_another_one_is_named(against):
    bad = train(Rank())
    good = train(Rank(), down_in=[WRONG])
    for rank in (good, bad):
        rank.step = 1
        rank.edge("output", "other", WRONG)
    difference = compare(Runs(against.log(good), against.log(bad))).place.difference
    assert (difference.name, difference.sources) == ("down", ("other", "up"))


def test_rows_that_are_much_alike_do_not_pass_for_being_in_order(against):
    alike = plus([[5.0] * 8] * 8, HIDDEN, 0.01)
    found = against(*two(**STRIDED | {"hidden": [[alike[::2]], [alike[1::2]]]}), hidden=[alike])
    assert (found.place, found.left_out) == (None, {})


def test_one_weight_that_was_not_loaded_is_named(against):
    bad = train(Rank(), weights={"down.weight": WRONG}, out=[WRONG])
    assert where(against(bad)) == "step 1, in the starting weights of down.weight"


def test_a_factor_that_began_midway_through_the_backward_is_not_clippings(against):
    gradients = {"up.weight": WRONG, "down.weight": times(GRADIENTS["down.weight"], 2)}
    clipped = {name: times(values, 0.7) for name, values in (GRADIENTS | gradients).items()}
    found = against(train(Rank(), gradients=gradients, applied=clipped))
    assert where(found) == "step 1, in the gradient of down.weight"
    assert found.place.difference.reading.match.factor == pytest.approx(2)


def test_microbatches_are_joined_as_ranks_are(against):
    calls = {name: [*own[0], *own[1]] for name, own in STRIDED.items()}
    assert where(against(train(Rank(), **calls))) is None


@pytest.mark.parametrize(("noise", "named"), [(1e-6, True), (1e-2, False)])
def test_the_tolerance_is_the_measured_noise(against, noise, named):
    found = against(train(Rank(), out=[plus(OUT, WRONG, 0.005)]), noise=noise)
    assert bool(found.place) == named


def test_a_slight_difference_is_blamed_for_the_clear_one_after_it(against):
    bad = train(Rank(), hidden=[plus(HIDDEN, WRONG, 0.05)], out=[plus(OUT, WRONG, 0.5)])
    assert where(against(bad, noise=1e-2)) == "step 1, in the forward of up"


def test_a_wrong_input_is_the_callers_fault(against):
    bad = train(Rank(), down_in=[WRONG], out=[WRONG])
    assert where(against(bad)) == "step 1, in the forward of the model"


def test_terms_of_a_sum_agree_if_they_are_reduced_and_are_named_if_not(against):
    terms = [[plus(HIDDEN, WRONG, -1)], [WRONG]]
    assert where(against(*two(hidden=terms, down_in=[[HIDDEN]] * 2))) is None
    found = against(*two(hidden=terms, out=[[WRONG], [DATA]], gradients=[SPOILT] * 2))
    assert (where(found), found.place.difference.reason) == (
        "step 1, in the forward of up",
        "unreduced",
    )


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"data": [WRONG]}, "step 1, in the data that the model is given"),
        ({"weights": dict.fromkeys(NAMES, WRONG)}, "step 1, in the starting weights"),
        ({"up": {"drew": 2}}, "step 1, in what it draws at random, such as a dropout mask"),
    ],
)
def test_runs_that_were_not_given_the_same_get_no_module(against, change, told):
    bad = train(Rank(), hidden=[WRONG], out=[WRONG], **change)
    parting = parting_of(against(bad, up={"drew": 1}).place, ("good", "bad"))
    assert (parting.where, parting.tensor.name) == (told, None)


def test_a_factor_in_every_gradient_is_told_as_one(against):
    doubled = {name: times(values, 2) for name, values in GRADIENTS.items()}
    place = parting_of(against(train(Rank(), gradients=doubled)).place, ("a", "b")).tensor
    assert (place.phase, place.name, place.factor) == ("backward", None, pytest.approx(2))


def test_clipping_does_not_spread_the_blame(against):
    gradients = GRADIENTS | {"up.weight": WRONG}
    clipped = {name: times(values, 0.8) for name, values in gradients.items()}
    found = against(train(Rank(), gradients=gradients, applied=clipped))
    assert where(found) == "step 1, in the gradient of up.weight"


def test_gradients_may_be_reduced_after_the_backward_but_must_be_by_the_step(against):
    own = [{name: plus(g, WRONG, sign) for name, g in GRADIENTS.items()} for sign in (1, -1)]
    assert where(against(*two(gradients=own, applied=[GRADIENTS] * 2))) is None
    forgotten = [GRADIENTS | {"down.weight": each["down.weight"]} for each in own]
    difference = against(*two(gradients=own, applied=forgotten)).place.difference
    assert (difference.reason, difference.name) == ("unreduced_gradient", "down.weight")


def test_a_gradient_that_is_none_differs_from_one_that_is_not(against):
    found = against(train(Rank(), gradients={"up.weight": None}))
    assert where(found) == "step 1, in the gradient of up.weight"


def test_another_rate_from_a_later_step_is_an_update_and_the_map_shows_it(against):
    found = against(train(Rank(), 4, rates={3: 0.11}), steps=4)
    assert where(found) == "step 3, in every update"
    assert found.place.difference.reading.match.factor == pytest.approx(1.1, rel=1e-3)
    row = compared_of(found, ("a", "b"), {}).heat["up"]
    assert max(row[:8]) < 2 and row[8] > 100


def test_what_cannot_be_compared_is_named_and_not_counted(against):
    bad = train(Rank())
    bad.records = [r for r in bad.records if r["name"] != "head"]
    unreadable = next(r for r in bad.records if (r["kind"], r["name"]) == ("output", "up"))
    unreadable["text"] = unreadable.pop("fingerprint") and "a Float8Tensor"
    found = against(bad)
    assert {why: list(names) for why, names in found.left_out.items()} == {
        "one_side": ["head"],
        "unreadable": ["up"],
    }
    assert (found.place, found.tensors) == (None, 10)


def test_a_run_that_fails_after_one_microbatch_has_no_other_data(against):
    bad = train(Rank(), **{name: own[0] for name, own in HALVES.items()})
    bad.records = [r for r in bad.records if r["kind"] in ("start", "input", "output")]
    found = against(bad, has_failed=True)
    assert (found.place, found.tensors) == (None, 0)


def test_a_recording_that_a_kill_cut_is_read_as_far_as_it_goes(against):
    good, bad = against.log(train(Rank(), 2)), against.log(train(Rank(), 2), has_failed=True)
    [file] = Path(bad.folder).iterdir()
    file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes())[:-900]))
    found = compare(Runs(good, bad))
    assert (found.place, found.steps) == (None, 2)


def test_stages_that_number_their_layers_from_zero_get_the_models_names(against):
    bad = train(Rank(), out=[WRONG])
    for record in bad.records:
        record["name"] = record["name"].replace("down", "0")
    assert where(against(bad)) == "step 1, in the forward of down"


def test_replicas_that_drift_apart_are_found_with_no_other_side(against):
    ranks = [train(Rank(0)), train(Rank(1), applied={"down.weight": WRONG})]
    log = against.log(*ranks)
    assert where(compare(Runs(log, log), with_itself=True)) == (
        "step 1, in the gradient of down.weight"
    )


def test_shards_that_start_unequal_are_no_replicas_and_are_named(against):
    other = train(Rank(1), weights={"up.weight": WRONG}, applied={"up.weight": WRONG})
    log = against.log(train(Rank(0)), other)
    found = compare(Runs(log, log), with_itself=True)
    assert (found.place, found.shards) == (None, ["up.weight"])


@pytest.mark.parametrize(
    ("again", "told"), [(HIDDEN, None), (OUT, "step 1, in the recompute of up")]
)
def test_a_recompute_must_give_what_that_module_gave(against, again, told):
    rank = train(Rank())
    rank.step = 1
    rank.edge("output", "up", again, None, during="recompute")
    log = against.log(rank)
    assert where(compare(Runs(log, log), with_itself=True)) == told
