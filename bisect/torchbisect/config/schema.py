"""The shape of matrix.yaml. The reader gives only text; the JSON Schema takes what editors see."""

import datetime
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import PydanticCustomError, core_schema

from torchbisect.config import limits
from torchbisect.config.document import Null, shown, suggest
from torchbisect.plumbing import durations

# Checks of single settings, shared by the file and the flags. Each raises ValueError.

DEVICES = ("auto", "cpu", "cuda", "rocm", "xpu", "hpu")


def valid_seconds(value: object) -> float:
    found = durations.parse(str(value))
    if found is None:
        raise ValueError(f"{shown(value)} is no time above 0. Give seconds, or write 10m or 1h30m.")
    return found


def valid_ranks(value: object) -> int:
    text = str(value)
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text) or int(text) > limits.RANKS:
        fix = "To try several, make `ranks` an axis." if isinstance(value, list) else "1 is off."
        raise ValueError(f"{shown(text)} is not a whole number from 1 to {limits.RANKS}. {fix}")
    return int(text)


def valid_python(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9][0-9]?t?", text) or int(text[2:].rstrip("t")) < 9:
        raise ValueError(
            f"{shown(text)} is no Python from 3.9 on. Write X.Y, such as 3.11 or 3.14t."
        )
    return text


def valid_device(text: str) -> str:
    if text.lower() not in DEVICES:
        near = "cuda" if text.lower() == "gpu" else text
        raise ValueError(f"unknown device {shown(text)}. {suggest(near, DEVICES)}")
    return text.lower()


def valid_variant(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9]*([._-][a-z0-9]+)*", text.lower()):
        raise ValueError(f"{shown(text)} is no wheel variant. Write cpu, cu130 or rocm7.2.")
    return text.lower()


def valid_date(text: str) -> str:
    found = re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)|(\d{4})(\d\d)(\d\d)", text)
    try:
        year, month, day = (int(part) for part in (found.groups() if found else ()) if part)
        return datetime.date(year, month, day).isoformat()
    except ValueError:
        raise ValueError(f"{shown(text)} is no date. Write YYYY-MM-DD.") from None


def valid_regex(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"{shown(text)} is not a valid regex: {error}. Put \\ before a literal ( [ * + or ?."
        ) from None
    if "\b" in text:
        raise ValueError("in double quotes \\b is a backspace. Put the regex in single quotes.")
    return text


def valid_capturing_regex(text: str) -> str:
    if not re.compile(valid_regex(text)).groups:
        raise ValueError(f"{shown(text)} has no group. Put ( ) around the value: 'loss: (\\S+)'.")
    return text


def valid_variable(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError(f"{shown(text)} is no variable's name. Use letters, digits and _.")
    return text


def valid_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", text):
        raise ValueError(
            f"{shown(text)} is no valid name. Use up to 100 letters, digits and _ . + -, "
            "and put a space after each colon."
        )
    return text


# The sections of the file

T = TypeVar("T")
_SCALAR = {"type": ["string", "number", "boolean", "null"]}


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _axis(value: object) -> object:
    """A mapping of labels to their text; a plain value has none."""
    if isinstance(value, dict):
        labels = {key: "" if isinstance(text, Null) else text for key, text in value.items()}
    else:
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise ValueError("an axis is a list of single values, or one `label: text` mapping.")
        if any(isinstance(item, Null) and not item for item in items):
            raise ValueError('a value is missing. List the values; write an empty one as "".')
        labels = dict.fromkeys(items)
    if not labels:
        raise ValueError("has no values. List at least one, or remove the axis.")
    return labels


def _metrics(value: object) -> object:
    names = _listed(value)
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return {name: {} for name in names}
    return value


Text = Annotated[str, WithJsonSchema(_SCALAR)]
Several = Annotated[list[T], BeforeValidator(_listed)]
Name = Annotated[str, AfterValidator(valid_name)]
Variable = Annotated[str, AfterValidator(valid_variable)]
Regex = Annotated[Text, AfterValidator(valid_regex)]
Ranks = Annotated[int, Field(ge=1), BeforeValidator(valid_ranks)]
Seconds = Annotated[
    float, BeforeValidator(valid_seconds), WithJsonSchema({"type": ["number", "string"]})
]
Tolerance = Annotated[
    float, Field(ge=0, allow_inf_nan=False), WithJsonSchema({"type": ["number", "string"]})
]
Axis = Annotated[
    dict[str, str | None],
    BeforeValidator(_axis),
    WithJsonSchema(
        {
            "anyOf": [
                _SCALAR,
                {"type": "array", "items": _SCALAR, "minItems": 1},
                {"type": "object", "additionalProperties": _SCALAR, "minProperties": 1},
            ]
        }
    ),
]
Pattern = dict[str, Several[Text]]


def _doc(text: str, default: Any = None) -> Any:
    return Field(default, description=text)


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def shorthand(cls, text: str) -> object:
        """What a single value in place of the mapping stands for."""
        return text

    @model_validator(mode="before")
    @classmethod
    def _keys(cls, data: object) -> object:
        if isinstance(data, str):
            data = {} if isinstance(data, Null) else cls.shorthand(data)
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if not key.startswith("x-")}
        for key in data:
            if key not in cls.model_fields:
                raise PydanticCustomError("unknown_key", "unknown key", {"key": key, "in": cls})
        return {key: value for key, value in data.items() if not isinstance(value, Null)}


class ProjectSection(ConfigSection):
    """The checkout that is installed into each environment, or just its path."""

    path: str = _doc("Its folder, relative to this file.", ".")
    install: Literal["editable", "wheel", "none"] | None = _doc(
        "By default editable if it has a pyproject.toml or setup.py, else none."
    )

    @classmethod
    def shorthand(cls, text: str) -> object:
        return {"path": text}


class RequirementSection(ConfigSection):
    """A package, or just its PEP 508 requirement."""

    name: str = Field(description="A PEP 508 requirement.")
    follow: Literal["torch"] | None = _doc("Take the version that pairs with each torch build.")
    index: str | None = _doc("The URL of the index that it comes from.")

    @classmethod
    def shorthand(cls, text: str) -> object:
        return {"name": text}


class MetricSection(ConfigSection):
    """A value that the repro prints, or just its `compare`."""

    regex: Annotated[str, AfterValidator(valid_capturing_regex)] | None = _doc(
        "Its first group is the value. By default the last NAME=number printed."
    )
    compare: Literal["exact", "lower", "higher"] | None = _doc("Which way is better, if one is.")
    rtol: Tolerance | None = _doc("A relative change up to this is no change.")
    gate: bool = _doc("A move for the worse, beyond its noise, fails the run.", False)

    @classmethod
    def shorthand(cls, text: str) -> object:
        return {"compare": text}


PARITY_RTOL = 1e-3


class ParitySection(ConfigSection):
    """Every cell must give the same values of the metric as its baseline cell."""

    metric: str
    baseline: dict[str, Text] = Field(description="Axes left out keep the cell's own value.")
    rtol: Tolerance = _doc("The relative difference allowed.", PARITY_RTOL)


class KnownSection(ConfigSection):
    """An expected failure."""

    cell: Pattern = _doc("The cells that it covers. By default all.", {})
    torch: Several[Text] = _doc("Builds and ranges, such as 2.6..2.13. By default all.", [])
    match: Regex | None = _doc("A regex, searched in 'Type: message'. By default any failure.")
    test: Several[Text] = _doc("The tests that it covers: IDs, files, or globs with * and ?.", [])
    why: Text = _doc("Shown in reports.", "")


class Launch(ConfigSection):
    """What a case may change."""

    description: Text = _doc("One line about it.", "")
    command: Several[Text] = _doc("One or several, run in order. No shell runs them.", [])
    args: Text | None = _doc("Arguments of the script, with placeholders.")
    env: dict[Variable, Text] = _doc("Variables, with placeholders.", {})
    junit: Text | None = _doc(
        "The JUnit file that the command writes, with placeholders; or a glob."
    )
    ranks: Ranks | None = _doc("The world size. By default the product of the degree axes.")
    timeout: Seconds | None = _doc("Seconds for one probe, or 10m or 1h30m.")


class Defaults(ConfigSection):
    axes: dict[Name, Axis] = _doc("Each axis's values, or a mapping of label: text.", {})
    python: Annotated[Text, AfterValidator(valid_python)] | None = _doc("X.Y")
    device: Annotated[str, AfterValidator(valid_device)] | None = _doc(", ".join(DEVICES))
    variant: Annotated[str, AfterValidator(valid_variant)] | None = _doc("Such as cpu or cu130.")
    timeout: Seconds | None = _doc("Seconds for one probe, or 10m or 1h30m.")
    reuse: bool = _doc(
        "Outcomes of earlier commands count, if the declared inputs are the same.", False
    )


class ReproSection(Launch, Defaults):
    """A script or command that shows a failure, or just the script's path."""

    script: str | None = _doc("Launched on every rank. The path is relative to this file.")
    cases: dict[Name, Launch] = _doc("Named cells, for suites that are no product of axes.", {})
    exclude: Several[Pattern] = _doc("Cells that match one of these are dropped.", [])
    include: Several[dict[str, Text]] = _doc("Whole cells to add.", [])
    sample: Literal["pairwise", "all"] = _doc("pairwise covers each pair of values.", "all")
    max_ranks: Ranks | None = _doc("Larger cells are left out.")
    project: ProjectSection | None = None
    files: Several[str] = _doc("Files, folders and globs that it depends on.", [])
    setup: Several[Text] = _doc("Commands run before an environment's first probe.", [])
    requires: Several[RequirementSection] = _doc("Packages beside torch.", [])
    as_of: Annotated[Text, AfterValidator(valid_date)] | None = _doc("Resolve them at this date.")
    pass_env: Several[Variable] = _doc("Variables to pass on although they look secret.", [])
    metrics: Annotated[dict[str, MetricSection], BeforeValidator(_metrics)] = _doc("By name.", {})
    parity: ParitySection | None = None
    known: Several[KnownSection] = _doc("Expected failures.", [])
    reports: Several[Regex] = _doc("Failures that `bisect triage` matches to this repro.", [])
    good: Text | None = _doc("The build where `bisect start` stops looking back.")

    @classmethod
    def shorthand(cls, text: str) -> object:
        return {"script": text}


class FileSection(Defaults):
    """torchbisect's matrix.yaml. The keys that a repro has too are its defaults."""

    name: Text | None = _doc("Names its history and PR comment. By default from its location.")
    torch: Several[Text] = _doc("The builds of `bisect run`.", ["latest"])
    repros: dict[Name, ReproSection] = _doc("By name.", {})


class _AsTyped(GenerateJsonSchema):
    """Adds the short forms that the validators accept."""

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        result = super().function_before_schema(schema)
        function = schema["function"]["function"]
        if function is _listed:
            return {"anyOf": [result, result["items"]]}
        if function is _metrics:
            return {"anyOf": [result, {"type": ["string", "array"], "items": {"type": "string"}}]}
        return result

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        short = ["string"] if "shorthand" in vars(schema["cls"]) else []
        return {**result, "type": ["object", *short, "null"], "patternProperties": {"^x-": {}}}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        result = self.generate_inner(schema["schema"])
        choices = result.get("anyOf", [result])
        return {"anyOf": [*(one for one in choices if one != {"type": "null"}), {"type": "null"}]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    schema = FileSection.model_json_schema(schema_generator=_AsTyped)
    return {"$schema": _AsTyped.schema_dialect, **schema, "title": "matrix.yaml", "type": "object"}
