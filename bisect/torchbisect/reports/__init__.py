"""Stored runs, as text for people and programs."""

from collections.abc import Sequence
from typing import Literal

from torchbisect.model.records import Run

Format = Literal["markdown", "json", "junit", "html"]


def render(
    run: Run,
    format: Format,
    against: Run | None = None,
    history: Sequence[Run] = (),
    log_diffs: Sequence[tuple[str, str]] = (),
) -> str:
    """One whole document. `history` is earlier runs of the same config, newest first.

    `log_diffs` are for the page, each with its title.
    """
    # Each renderer is imported on demand, so that no command pays for another's libraries.
    if format == "json":
        from torchbisect.reports.json_report import render_json

        return render_json(run, against)
    if format == "markdown":
        from torchbisect.reports.markdown import render_markdown

        return render_markdown(run, against)
    if format == "junit":
        from torchbisect.reports.junit import render_junit

        return render_junit(run, against)
    from torchbisect.reports.page import render_html

    return render_html(run, against, history, log_diffs)
