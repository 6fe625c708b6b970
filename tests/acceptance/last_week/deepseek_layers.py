"""DeepSeek-V3 671B has the depth of the published checkpoint."""

import torchtitan.models.deepseek_v3  # noqa: F401
from torchtitan.protocols.train_spec import get_train_spec

args = get_train_spec("deepseek_v3").model_args["671B"]
assert args.n_layers == 61, f"671B has {args.n_layers} layers"
print("ok")
