"""A causal language model from transformers. It computes in float32, but holds its weights as they are stored."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fewbits._arrays import Array
from fewbits._llm.text import HELD_BACK, Text
from fewbits._words import cause_of, first_few

try:
    import torch
    import transformers
    from torch import nn
except ImportError as error:
    raise ImportError(f"running a model on text needs {error.name}: install fewbits with its [torch] extra") from None

from fewbits._ops.torch_threads import torchs_threads

#: Logits held at a time.
_CHUNK = 1 << 24


class _Reached(Exception):
    """Ends a forward pass at the head."""


class LanguageModel:
    def __init__(self, folder: Path, dtype: str, text: Text) -> None:
        """Too little text is refused before the weights are read."""
        self.notes: list[str] = []
        with _quietly(folder):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            kinds = config.architectures or ["ForCausalLM"]
            if not kinds[0].endswith(("ForCausalLM", "LMHeadModel")):
                raise ValueError(f"it is a {kinds[0]}, not a causal language model")
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.samples, self.held_back = self._cut(tokenizer, text, config.get_text_config())
        with _quietly(folder):
            options = {"dtype": getattr(torch, dtype), "weights_only": True, "output_loading_info": True}
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False, **options)
            self.model: Any = loaded[0]
            if missing := sorted(loaded[1]["missing_keys"]):
                raise ValueError(f"it lacks {first_few(missing)}")
        self.model.eval().requires_grad_(False)
        self.head: Any = self.model.get_output_embeddings()
        #: Parameters' stand-ins, by the parameter's id. Each is made when its module runs.
        self.replaced: dict[int, Callable[[], torch.Tensor]] = {}
        #: The parameters that are widened just now, by the address of the copy.
        self._widened: dict[int, torch.Tensor] = {}
        for module in self.model.modules():
            self._widen_when_run(module)
        with self.running():
            probe = self.samples[:1, :2]
            self._is_head_last = torch.equal(self.head(self.hidden(probe)), self.model(probe, use_cache=False).logits)

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torchs_threads():
            yield

    def parameter(self, name: str) -> nn.Parameter | None:
        """By its name in the checkpoint, which may leave out the base model's."""
        for owner in (self.model, self.model.base_model):
            try:
                return owner.get_parameter(name)  # type: ignore[no-any-return]
            except AttributeError:
                continue
        return None

    def projections(self, names: Any) -> dict[str, nn.Module]:
        """Those of the named weights that belong to a linear layer other than the head."""
        kinds = nn.Linear, transformers.pytorch_utils.Conv1D
        modules = {id(m.weight): m for m in self.model.modules() if isinstance(m, kinds) and m is not self.head}
        return {name: modules[id(weight)] for name in names if id(weight := self.parameter(name)) in modules}

    def hidden(self, tokens: torch.Tensor) -> torch.Tensor:
        """What the head is given."""

        def stop(_: nn.Module, arguments: tuple[torch.Tensor]) -> None:
            given.append(arguments[0])
            raise _Reached

        given: list[torch.Tensor] = []
        with self.head.register_forward_pre_hook(stop, prepend=True), suppress(_Reached):
            self.model(tokens, use_cache=False)
        return given.pop()

    def chunks(self, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.split(hidden.flatten(0, 1), max(128, _CHUNK // len(self.head.weight)))

    def log_probabilities(self, chunk: torch.Tensor) -> torch.Tensor:
        if self._is_head_last:
            return self.head(chunk).log_softmax(-1)  # type: ignore[no-any-return]
        # The model scales or caps its logits, so it has to be run, with the chunk slipped in before its head.
        with self.head.register_forward_pre_hook(lambda *_: (chunk[None],)):
            return self.model(self.samples[:1, :1], use_cache=False).logits[0].log_softmax(-1)  # type: ignore[no-any-return]

    def divergence(
        self, tokens: torch.Tensor, others: Mapping[str, Callable[[], Array]], progress: Callable[[int, int], object]
    ) -> float:
        """The mean KL, in nats per token, from this model to the one with `others` for some parameters."""
        total = 0.0
        with self.running():
            for number, batch in enumerate(torch.split(tokens, HELD_BACK)):
                progress(number * HELD_BACK, len(tokens))
                ours = self.chunks(self.hidden(batch))
                with self._replacing(others):
                    theirs = self.chunks(self.hidden(batch))
                for our, their in zip(ours, theirs, strict=True):
                    reference = self.log_probabilities(our)
                    with self._replacing(others):
                        gap = reference - self.log_probabilities(their)
                    total += float(gap.mul_(reference.exp_()).sum(-1).double().sum())
        return max(total / tokens.numel(), 0.0)

    @contextmanager
    def saving_weights_as_stored(self) -> Iterator[None]:
        """Autograd would keep every widened weight until the backward pass. This widens them again instead."""

        def pack(tensor: torch.Tensor) -> Any:
            stored = self._widened.get(tensor.untyped_storage().data_ptr())
            return (
                tensor.detach() if stored is None else (stored, tensor.shape, tensor.stride(), tensor.storage_offset())
            )

        def unpack(packed: Any) -> Any:
            return packed[0].float().as_strided(*packed[1:]) if isinstance(packed, tuple) else packed

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield

    @contextmanager
    def _replacing(self, others: Mapping[str, Callable[[], Array]]) -> Iterator[None]:
        self.replaced.update({id(self.parameter(name)): partial(_as_float32, read) for name, read in others.items()})
        try:
            yield
        finally:
            self.replaced.clear()

    def _widen_when_run(self, module: nn.Module) -> None:
        stored = {name: p for name, p in module._parameters.items() if p is not None and p.is_floating_point()}
        for parameter in stored.values():
            # A parent may use a small parameter without running its module.
            if parameter.ndim < 2:
                parameter.data = parameter.data.float()

        def widen(*_: Any) -> None:
            for name, parameter in stored.items():
                if id(parameter) in self.replaced:
                    module._parameters[name] = self.replaced[id(parameter)]()  # type: ignore[assignment]
                elif parameter.dtype != torch.float32 and type(module) is not nn.Embedding:
                    module._parameters[name] = copy = parameter.float()  # type: ignore[assignment]
                    self._widened[copy.data_ptr()] = parameter

        def restore(_: nn.Module, arguments: Any, output: Any) -> Any:
            for name, parameter in stored.items():
                self._widened.pop(module._parameters[name].data_ptr(), None)  # type: ignore[union-attr]
                module._parameters[name] = parameter
            return output.float() if type(module) is nn.Embedding and output is not None else None

        if stored:
            module.register_forward_pre_hook(widen)
            module.register_forward_hook(restore, always_call=True)

    def _cut(self, tokenizer: Any, text: Text, config: Any) -> tuple[torch.Tensor, torch.Tensor]:
        length = min(text.seq_len, getattr(config, "max_position_embeddings", None) or text.seq_len)
        if length < text.seq_len:
            self.notes.append(f"Samples have {length} tokens, the most that the model takes.")
        tokens = torch.tensor(tokenizer(text.content, verbose=False).input_ids, dtype=torch.int64)
        if len(tokens) < 2 * length:
            raise ValueError(
                f"{text.label} is too short: it has {len(tokens)} tokens, and two samples need {2 * length}. "
                "Give more text, or a lower --seq-len."
            )
        if tokens.max() >= config.vocab_size:
            raise ValueError(
                f"the tokenizer gives the id {int(tokens.max())}, but the model has {config.vocab_size} tokens"
            )
        samples = tokens[: len(tokens) // length * length].view(-1, length)
        if len(samples) < text.samples:
            self.notes.append(f"The text gives only {len(samples)} samples of {length} tokens, not {text.samples}.")
        return samples[: text.samples], samples[text.samples : text.samples + HELD_BACK]


def _as_float32(read: Callable[[], Array]) -> torch.Tensor:
    return torch.from_numpy(read().converted(np.float32))


@contextmanager
def _quietly(folder: Path) -> Iterator[None]:
    """Without the bars and advice of transformers and all that it imports, and with its many kinds of error as one."""
    settings: Any = transformers.utils.logging
    had_bars, was_disabled = settings.is_progress_bar_enabled(), logging.root.manager.disable
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(max(was_disabled, logging.WARNING))
        settings.disable_progress_bar()
        try:
            yield
        except Exception as error:
            raise ValueError(f"transformers cannot run {folder} on text: {cause_of(error)}") from error
        finally:
            logging.disable(was_disabled)
            if had_bars:
                settings.enable_progress_bar()
