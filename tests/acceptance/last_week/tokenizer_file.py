"""Llama 3's tokenizer loads from a tokenizer.model file."""

import base64
import tempfile
from pathlib import Path

import torchtitan.models.llama3  # noqa: F401
from torchtitan.config_manager import JobConfig
from torchtitan.protocols.train_spec import get_train_spec

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "tokenizer.model")
    path.write_text("".join(f"{base64.b64encode(bytes([i])).decode()} {i}\n" for i in range(256)))
    config = JobConfig()
    config.model.tokenizer_path = str(path)
    tokenizer = get_train_spec("llama3").build_tokenizer_fn(config)
    assert tokenizer.decode(tokenizer.encode("hello", bos=False, eos=False)) == "hello"
print("ok")
