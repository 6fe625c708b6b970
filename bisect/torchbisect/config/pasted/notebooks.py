"""A Jupyter notebook as one script."""

import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from os.path import normpath
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from torchbisect.config.document import Place, decode
from torchbisect.config.pasted import magics, python_text
from torchbisect.config.pasted.program import Program
from torchbisect.config.wording import shown
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Origin
from torchbisect.model.words import count
from torchbisect_workers.inside import rank

_TORCHS_OWN = re.compile(r"torch|(pytorch-)?triton|nvidia-.*-cu\d+|pip")
_FOLLOWING = ("torchvision", "torchaudio")  # a pin of these would be for one torch only


def read(path: Path, text: str) -> Program:
    place = Place(str(path))
    cells = [_cell(source, n, place) for n, source in enumerate(_sources(text, place), 1)]
    _check_reloads(cells, place)
    lines, starts = [""], []
    for cell in cells:
        # An exit in an earlier cell must not pass for the notebook's end.
        lines.append(f"{rank.CELLS_LEFT} = {len(cells) - cell.number}  # %% cell {cell.number}")
        starts.append(len(lines))
        lines += cell.code.split("\n")
    source = "\n".join([*lines, ""])
    statements = (each for cell in cells for each in python_text.parse(cell.code).body)
    if all(type(each).__name__ == "Pass" for each in statements):
        raise place.error("the notebook has no Python to run.")
    requires = [each for cell in cells for each in _requirements(cell, place)]
    told = f"{path.name}: took {count(len(cells), 'code cell')}"
    told += f", and the packages {', '.join(requires)}" if requires else ""
    modules = {name: text for cell in cells for name, text in cell.modules.items()}
    origin = Origin(path, (told,), tuple(starts))
    return Program(python_text.completed(source), origin, modules, tuple(requires))


def _sources(text: str, place: Place) -> list[str]:
    import nbformat

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            book = nbformat.convert(nbformat.reader.reads(text), 4)  # type: ignore[no-untyped-call]
        language = book.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        sources = [cell.source for cell in book.cells if cell.cell_type == "code"]
        sources = [decode(source.encode(errors="replace")) for source in sources]
    except Exception as error:  # nbformat lets whatever a damaged file causes through
        cause = str(error.__cause__ or error).partition("\n")[0][:200]
        raise place.error(f"is no notebook that Jupyter could open: {cause}") from None
    if not str(language).lower().startswith("python"):
        raise place.error(f"is a notebook for {shown(str(language))}, and not for Python.")
    return sources


def _cell(source: str, number: int, place: Place) -> magics.Cell:
    try:
        cell = magics.translated(textwrap.dedent(source), number)
        cell.code = python_text.echoing(cell.code, python_text.parse(cell.code).body[-1:])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(cell.code, "cell", "exec")  # which refuses a bare `await`, as a script would
    except SyntaxError as error:
        raise place.error(f"code cell {number}, line {error.lineno or 1}: {error.msg}.") from None
    except magics.MagicError as error:
        raise _refusal(number, str(error), place) from None
    return cell


def _refusal(number: int, magic: str, place: Place) -> UsageError:
    """Leaving the magic out might pass without running the job."""
    advice = "Write it in Python, or remove it."
    if magic.startswith("!"):
        advice = (
            "Remove it: give a package with --with, prepare files beforehand, or, if it starts "
            "the job, save its script and give that line after `--`."
        )
    return place.error(
        f"code cell {number} has {shown(magic)}, which cannot run here as in Jupyter. {advice}"
    )


def _check_reloads(cells: Sequence[magics.Cell], place: Place) -> None:
    """`%autoreload` does nothing, unless the notebook rewrites a module."""
    written = [normpath(cell.writes) for cell in cells if cell.writes and cell.modules]
    reloading = next((cell for cell in cells if cell.reloads), None)
    if reloading and len(set(written)) < len(written):
        raise _refusal(reloading.number, "%autoreload", place)


def _requirements(cell: magics.Cell, place: Place) -> Iterator[str]:
    for word in cell.packages:
        try:
            name = str(canonicalize_name(Requirement(word).name))
        except InvalidRequirement:
            name = ""
        if not name or (word.endswith((".whl", ".tar.gz", ".zip")) and "@" not in word):
            raise _refusal(cell.number, f"!pip install {word}", place)
        if not _TORCHS_OWN.fullmatch(name):
            yield name if name in _FOLLOWING else word
