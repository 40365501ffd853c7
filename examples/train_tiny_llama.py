"""Train examples/tiny-llama, the checkpoint that `make demo` and the tests use. It takes a few minutes on two cores.

The text is the language reference that ships with Python (`pydoc_data`, under the PSF licence), so nothing is
downloaded. Every width is a multiple of 64, which all block formats can hold.
"""

import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

FOLDER = Path(__file__).with_name("tiny-llama")
VOCABULARY, CONTEXT, BATCH, STEPS = 512, 128, 16, 1500
END = "<|endoftext|>"


def train_tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=[END], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)


def train_model(tokens: torch.Tensor) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS, pct_start=0.1)
    windows = tokens.unfold(0, CONTEXT, 1)
    for step in range(STEPS):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"step {step}: loss {loss.item():.2f}", flush=True)
    return model.eval()


def main() -> None:
    torch.manual_seed(0)
    # Topics repeat each other's paragraphs, which would leak into the held-out part.
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")))
    tokenizer = train_tokenizer(paragraphs)
    tokens = torch.tensor(tokenizer("\n".join(paragraphs))["input_ids"])
    held_out = tokens[-32 * CONTEXT :].view(32, CONTEXT)
    model = train_model(tokens[: -held_out.numel()]).to(torch.bfloat16)
    model.save_pretrained(FOLDER)
    tokenizer.save_pretrained(FOLDER)
    with torch.no_grad():
        perplexity = math.exp(model.float()(held_out, labels=held_out).loss)
    print(f"held-out perplexity: {perplexity:.1f}, where guessing gives {VOCABULARY}")


if __name__ == "__main__":
    main()
