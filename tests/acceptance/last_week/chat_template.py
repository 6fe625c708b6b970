"""Turn a chat into a batch of token ids and run a small model on it."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

words = ["[UNK]", "user", "assistant", "hello", "there"]
core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="[UNK]"))
core.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]")
tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"

ids = tokenizer.apply_chat_template(
    [{"role": "user", "content": "hello there"}], return_tensors="pt"
)
model = GPT2LMHeadModel(GPT2Config(vocab_size=len(words), n_embd=8, n_layer=1, n_head=2))
with torch.no_grad():
    logits = model(ids).logits
assert logits.shape == (1, 3, len(words)), logits.shape
print("ok")
