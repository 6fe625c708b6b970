"""The script that `bisect reduce` made, as a report tells it."""

from torchbisect.model.records import Reduction, Run
from torchbisect.model.words import count
from torchbisect.reports.outline import Code, CodeBlock, Entry, Fact, Phrase, fact, listed
from torchbisect_workers.files import shortest_path


def _file(run: Run, reduction: Reduction) -> Code:
    return Code(shortest_path(reduction.output, run.cwd))


def claim(run: Run, reduction: Reduction) -> Phrase:
    if reduction.reduced is None:
        return ("no script was made",)
    sizes = f"reduced {count(reduction.lines_before, 'line')} to {reduction.lines:,}"
    if reduction.lines >= reduction.lines_before:
        sizes = f"wrote one script of {count(reduction.lines, 'line')}, which is no shorter"
    return (f"{sizes}, in ", _file(run, reduction))


def entries(run: Run, reduction: Reduction) -> list[Entry]:
    if (reduced := reduction.reduced) is None:
        return []
    facts = [
        Fact("fails", [(name,) for name in reduced.fails]),
        Fact("passes", [(name,) for name in reduced.passes]),
    ]
    if reduced.is_confirmed:
        facts.append(fact("confirmed", "on each of those, launched cold, alone in an empty folder"))
    elif reduced.is_alone:
        facts.append(fact("unconfirmed", "it has shown this only when launched warm"))
    else:
        files = (", such as ", *listed(map(Code, reduced.reads), 3)) if reduced.reads else ()
        facts.append(
            fact("unconfirmed", "it has shown this only among the repro's own files", *files)
        )
    script = CodeBlock("Script", reduced.script, "python")
    return [Entry((_file(run, reduction),), facts, context=script, next=reduction.next)]
