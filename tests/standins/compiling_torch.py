"""A stand-in torch whose compiler has the real one's ways in. Its bug adds 1 to every result."""

import textwrap

CONFIG_MODULE = """
import sys, types

class ConfigModule(types.ModuleType):
    def __getattr__(self, name):
        if name not in vars(self)["_config"]:
            raise AttributeError(name)
        return self._config[name]

    def __setattr__(self, name, value):
        self._config[name] = value

def install(name, **defaults):
    module = sys.modules[name]
    vars(module).update(_config=dict(defaults), _default=defaults)
    module.__class__ = ConfigModule
"""
TOP = """
from torch.version import __version__
import torch._dynamo, torch._inductor.config, torch.fx

class Backend:
    def __init__(self, name, options):
        self.compiler_name, self.config = name, dict(options or {})

def compile(function, backend="inductor", options=None):
    return torch._dynamo.optimize(backend=Backend(backend, options))(function)
"""
DYNAMO = """
from torch._dynamo import config, convert_frame

def optimize(backend, disable=False):
    def compiled(function):
        def call(x):
            if disable or config.disable:
                return function(x)
            try:
                return function(x) + convert_frame._compile(function.__code__, backend)
            except NotImplementedError:
                if config.suppress_errors:
                    return function(x)
                raise
        return call
    return compiled
"""
CONVERT_FRAME = """
from torch._dynamo import config
from torch._dynamo.output_graph import OutputGraph

def _compile(code, backend):
    if "print" in code.co_names and not config.allow_printing:
        raise NotImplementedError("cannot trace a side effect")
    return OutputGraph().call_user_compiler(backend)
"""
OUTPUT_GRAPH = """
import torch

class OutputGraph:
    def call_user_compiler(self, backend):
        graph = torch.fx.Graph()
        if getattr(backend, "compiler_name", backend) == "inductor":
            from torch._inductor.fx_passes.post_grad import post_grad_passes
            post_grad_passes(graph, backend.config)
        return graph.error
"""
POST_GRAD = """
from torch._inductor import config

def sort_nodes(graph):
    pass

def fold_constants(graph):
    graph.error += {bug}

def reorder(graph):
    graph.error += 1

def post_grad_passes(graph, options):
    sort_nodes(graph)
    config._config.update(options)
    if config.reorder:
        reorder(graph)
    if config.fold and config.verbose is not None:
        fold_constants(graph)
"""
INSTALL = "from torch.utils._config_module import install\ninstall(__name__, {})\n"


def files(*, is_buggy):
    texts = {
        "__init__": TOP,
        "utils/__init__": "",
        "utils/_config_module": CONFIG_MODULE,
        "fx/__init__": "class Graph:\n    error, nodes = 0, ()\nclass GraphModule: pass\n",
        "_dynamo/__init__": DYNAMO,
        "_dynamo/config": INSTALL.format(
            "disable=False, suppress_errors=False, allow_printing=False"
        ),
        "_dynamo/convert_frame": CONVERT_FRAME,
        "_dynamo/output_graph": OUTPUT_GRAPH,
        "_inductor/__init__": "",
        "_inductor/config": INSTALL.format("fold=True, reorder=False, verbose=False"),
        "_inductor/fx_passes/__init__": "",
        "_inductor/fx_passes/post_grad": POST_GRAD.format(bug=int(is_buggy)),
    }
    return {f"torch/{name}.py": textwrap.dedent(text) for name, text in texts.items()}
