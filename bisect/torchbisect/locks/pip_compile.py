"""pip-compile, with two things that uv has and pip lacks. Run as a script by the build's Python.

The first argument lists packages for which other packages' requirements are ignored.
"""

import sys
from typing import Any


def ignore_requirements_on(names: set[str]) -> None:
    from pip._internal.resolution.resolvelib.provider import PipProvider

    original = PipProvider.get_dependencies

    def get_dependencies(self: Any, candidate: Any) -> Any:
        return [
            requirement
            for requirement in original(self, candidate)
            # A candidate with extras depends on itself without them.
            if requirement.project_name not in names - {candidate.project_name}
        ]

    PipProvider.get_dependencies = get_dependencies  # type: ignore[method-assign]


def date_local_files_by_the_index() -> None:
    """pip's date limit lets every local file through, however new it is."""
    from pip._internal.index.package_finder import PackageFinder

    original = PackageFinder.find_all_candidates

    def find_all_candidates(self: Any, project_name: str) -> Any:
        found = original(self, project_name)
        dated = {candidate.version for candidate in found if not candidate.link.is_file}
        return [candidate for candidate in found if candidate.version in dated or not dated]

    PackageFinder.find_all_candidates = find_all_candidates  # type: ignore[method-assign]


def main() -> None:
    from piptools.scripts.compile import cli

    overridden, *arguments = sys.argv[1:]
    ignore_requirements_on(set(overridden.split(",")))
    if any(argument.startswith("--uploaded-prior-to") for argument in arguments):
        date_local_files_by_the_index()
    cli(arguments, prog_name="pip-compile")


if __name__ == "__main__":
    main()
