import dataclasses

import msgspec
import pytest

from standins.runs import matrix, regression
from torchbisect.model import records
from torchbisect.store import Store, forms
from torchbisect_workers import types

FORMS = [f for f in vars(forms).values() if isinstance(f, type) and f.__module__ == forms.__name__]


@pytest.mark.parametrize("form", FORMS)
def test_a_form_has_every_field_of_its_record(form):
    """A field that only one of them has would be dropped in silence."""
    record = getattr(records, form.__name__, None) or getattr(types, form.__name__)
    keys = {f.name for f in msgspec.structs.fields(form)}
    keys = {"stop" if key in ("stop_code", "stopped_because") else key for key in keys}
    # An overlay's swap is only a way to launch it, and whether an outcome steers is decided anew.
    assert keys == {f.name for f in dataclasses.fields(record)} - {"swap", "steers"}


def test_a_run_comes_back_as_it_was_saved(tmp_path):
    saved = matrix(findings=(regression(),))
    Store(tmp_path).save_run(saved)
    assert Store(tmp_path).load_run(saved.id) == saved
