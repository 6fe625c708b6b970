"""A message without what varies from run to run, such as the names that compilers make up."""

import re

MARK = "<#>"

# FX names a node after its operator, and numbers the repeats.
_OPERATORS = "|".join(
    re.findall(
        r"\w+",
        """abs add addmm alias all_gather_into_tensor all_reduce all_to_all_single amax any arange
        argmax as_strided auto_functionalized bmm cat chunk clamp clamp_max clamp_min clone cond
        constant_pad_nd contiguous conv2d convert_element_type convolution copy cos cumsum detach
        div dropout embedding empty eq erf exp expand fill flatten float floordiv full gather ge
        gelu getattr getitem gt index index_put iota item layer_norm le linear local_scalar_dense
        log lt masked_fill matmul max maximum mean min minimum mm mod mul ne neg nonzero ones pad
        permute pow reciprocal reduce_scatter_tensor relu repeat reshape rsqrt scalar_tensor scatter
        select setitem sigmoid silu sin size slice slice_scatter softmax split split_with_sizes sqrt
        squeeze stack sub sum sym_numel sym_size sym_stride t tanh to to_copy topk transpose truediv
        unbind unsafe_view unsqueeze var_mean view wait_tensor where zeros""",
    )
)
_NODE = rf"_?(?:{_OPERATORS})_?(?:_(?:default|tensor|scalar|int|backward))?"
GENERATED = re.compile(
    rf"(?<![\w.])(?:{_NODE}_\d+|arg\d+_\d+|(?:primals|tangents|submod|subgraph)_\d+|(?:buf|op)\d+"
    r"|[lLgG]_\w{1,300}_\d*|(?:triton|cpp|cuda|cutlass)_(?:[a-z]{3}_)?fused\w*)(?!\w)"
    r"|(?:(?<=[Nn]ode )|(?<=[Nn]ode ['`])|(?<=%))[a-z_]\w{0,100}_\d+\b"
)
_FIRST_NODE = re.compile(rf"(?<![\w.]){_NODE}(?!\w)")


def equal_but_for_names(a: str, b: str) -> bool:
    """Whether two headlines differ at most in generated names.

    An operator's first node has no number, so only the other headline shows that it is a name.
    """
    return MARK in a + b and _FIRST_NODE.sub(MARK, a) == _FIRST_NODE.sub(MARK, b)


# What follows these is the same advice, or a stack, whatever went wrong.
_APPENDIX = re.compile(
    r"^\s*(?:from user code:|Set TORCH|You can suppress this|While executing |Original traceback"
    r"|Exception raised from |C\+\+ CapturedTraceback|To execute this test|target: )",
    re.MULTILINE,
)
_ADVICE = re.compile(r"^ *(?:Hint|Tip|For more \w+)\b.*", re.MULTILINE)
_EXPLANATION = re.compile(r"^ *Explanation: (.*)", re.MULTILINE)
_NUMBER = r"(?:(?<![\w)\]])[-+])?(?:\d+(?:\.\d+)*(?:e[-+]?\d+)?|\b(?:nan|inf)\b)"
_VARYING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r",? please report a bug to PyTorch\.?|\. Did you mean: .*", ""),
        (r"(?<=maximum recursion depth exceeded).*", ""),
        (r"\b[a-z]{2,10}://\S+", "<url>"),
        (r"(?:[\w.~+-]{0,80}/)+(\w+\.(?:cpp|cc|cu|cuh|h))\b", r"\1"),
        (r"(?<![\w>)])(?:[A-Z]:\\|~?\.{0,2}/)[^\s'\",:;)]+", "<path>"),
        (GENERATED.pattern, MARK),
        (r"\b0x[0-9a-fA-F]+|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "#"),
        (r"(?<![\w.])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,}\b", "#"),
        (r"\b(?=[a-z]*\d)(?=\d*[a-z])[a-z0-9]{24,}\b|\btmp\w{8}\b", "#"),
        (r"\b(?:Fake|Functional)?[Tt]ensor\((?:[^()]|\([^()]*\))*\)", "<tensor>"),
        (r"\b\d+\.\d+\.\d+(?:(?:a|b|rc|\.dev|\.post)\d+)*(?:\+[\w.]+)?", "#"),
        (r"\b(?:cuda|xpu|hpu|cpu):\d+", "<device>"),
        (rf"\b(?:[su]|zuf)\d+\b|{_NUMBER}", "#"),
        (r"# ?(?:[KMGT]i?B|bytes?)\b", "# bytes"),
        (r"#(?: ?[,x*] ?#)+", "#"),
        (r"(?<=\w)\(\)", ""),
        (r"(?:torch\.Size\()?[\[(](?:#,?)?[\])](?:(?<=\])\))?", "[#]"),
        (r"\s+", " "),
    )
]
_NAME = re.compile(
    r"""(?<!\w)(['"`])([A-Za-z_][\w.#]*)\1"""
    r"|\b(?:aten|prims|c#d|_c#d_functional)(?:\.|::)(\w+)|\b(\w+\.(?:cpp|cc|cu|cuh|h))\b"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_a-zA-Z]")
_HOP = re.compile(r"higher[- _]?order[- _]?op(?:erator)?s?", re.IGNORECASE)
_ENDING = re.compile(r"(?<=...)(?:ations?|ating|ated|ates?|ing|ions?|ed|es|e|ly|(?<!s)s)$")
_FILLER = frozenset(
    re.findall(
        r"\w+",
        """an and are as assert assertion at be been but by can cannot could did do does doesn
        dynamo error exception failed for from got has have if in into is it its may must no not of
        on or path please raise self should so that the their there this to torch url was we were
        when where which while will with you your attempted call calling currently how know only
        support supported supports trace tracing unsupported use yet""",
    )
)


def body(message: str) -> str:
    return _APPENDIX.split(message[:4000], maxsplit=1)[0].strip()


def normalise(text: str) -> str:
    text = text[:1000]
    for pattern, replacement in _VARYING:
        text = pattern.sub(replacement, text)
    return text.strip(" .")


def headline(message: str) -> str:
    """The part of a message that names the failure, normalised.

    It is only the start, because in a log later lines may be someone else's output.
    """
    text = body(message)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    count = 1
    while count < min(len(lines), 3) and lines[count - 1].endswith(":"):
        count += 1
    # Dynamo's first line is only a category.
    explained = [line for line in _EXPLANATION.findall(text)[:1] if len(words(line)) > 1]
    return normalise(" ".join(lines[:count] + explained))


def words(text: str) -> tuple[str, ...]:
    """Stems of the words that carry meaning, in order."""
    found = (word.lower() for word in _WORD.findall(_HOP.sub("HOP ", text)))
    kept = (word for word in found if word not in _FILLER and (word[1:] or not word.isascii()))
    return tuple(_ENDING.sub("", word) for word in kept)


def names(text: str) -> frozenset[str]:
    """The operators, attributes and source files that a headline is about."""
    found = (quoted or operator or file for _, quoted, operator, file in _NAME.findall(text))
    kept = (name for name in found if not name.endswith("#"))
    return frozenset(
        name.rpartition(".")[2] if name.startswith("torch.") else name for name in kept
    )


def identifiers(text: str) -> frozenset[str]:
    """Names from code, without the numbered ones that a compiler makes up."""
    return frozenset(
        name for name in re.findall(r"[\w#]+", text) if "_" in name and name[-1] != "#"
    )


def opening(message: str) -> tuple[str, ...]:
    """The words of a message's first paragraphs, without the advice."""
    return words(normalise(_ADVICE.sub("", body(message))))


def likeness(a: tuple[str, ...], b: tuple[str, ...]) -> float:
    """How alike two sets of words are, from 0 to 1: Dice's coefficient."""
    first, second = set(a), set(b)
    return 2 * len(first & second) / (len(first) + len(second)) if first and second else 0.0


def share(part: tuple[str, ...], whole: tuple[str, ...]) -> float:
    """How much of `part` is found in `whole`."""
    return len(set(part) & set(whole)) / len(set(part)) if part else 0.0


def swapped(a: tuple[str, ...], b: tuple[str, ...], enough: int) -> bool:
    """Whether they are one short template about two things.

    `loss differs` and `gradient differs` are an example.
    """
    if len(a) != len(b) or set(a) == set(b):
        return False
    equal = sum(x == y for x, y in zip(a, b, strict=True))
    return len(a) - equal <= 2 and equal < enough
