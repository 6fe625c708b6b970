"""A contract for import-linter, which can forbid named packages but not all others."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class OnlyImports(Contract):
    source = fields.StringField()
    allowed = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        allowed = {self.source, *self.allowed, *sys.stdlib_module_names}
        others = [
            f"{module} imports {imported}"
            for module in sorted({self.source, *graph.find_descendants(self.source)})
            for imported in sorted(graph.find_modules_directly_imported_by(module))
            if not any(f"{imported}.".startswith(f"{name}.") for name in allowed)
        ]
        return ContractCheck(kept=not others, metadata={"others": others})

    def render_broken_contract(self, check):
        for line in check.metadata["others"]:
            output.print_error(line)
