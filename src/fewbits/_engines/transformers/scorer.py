"""The arithmetic of a `Score`, from two models' logits. It knows nothing of what ran them."""

import math

import torch

from fewbits._engines.score import Score

#: Neighbouring tokens' errors go together, so the standard error is that of the means of runs of this many.
_RUN = 64


class Scorer:
    """Takes the logits for every position of `tokens`, which is [samples, length], in order and a few at a time."""

    def __init__(self, tokens: torch.Tensor) -> None:
        self._shape = tokens.shape
        self._labels_left = tokens.roll(-1, 1).reshape(-1, 1)
        self._figures: list[torch.Tensor] = []

    def add(self, original_logits: torch.Tensor, quantized_logits: torch.Tensor) -> None:
        """Both are [positions, vocabulary]."""
        positions = len(original_logits)
        labels = self._labels_left[:positions].to(original_logits.device)
        self._labels_left = self._labels_left[positions:]
        original = original_logits.log_softmax(-1)
        quantized = quantized_logits.log_softmax(-1)

        original_top = original.argmax(-1, keepdim=True)
        same_top = quantized.gather(1, original_top)[:, 0] == quantized.amax(-1)
        original_likelihoods = original.gather(1, labels)[:, 0]
        likelihoods = quantized.gather(1, labels)[:, 0]
        # In place, since each of these is as wide as the vocabulary.
        log_ratios = quantized.sub_(original)
        kl = log_ratios.mul_(original.exp_()).sum(-1).neg_()
        self._figures.append(torch.stack([kl, same_top, original_likelihoods, likelihoods]).cpu())

    def score(self) -> Score:
        kl, same_top, original_likelihoods, likelihoods = torch.cat(self._figures, 1).double()
        runs = torch.tensor_split(kl, max(2, len(kl) // _RUN))
        means = torch.stack([run.mean() for run in runs])
        return Score(
            kl=max(float(kl.mean()), 0.0),
            standard_error=float(means.std()) / math.sqrt(len(means)),
            same_top=float(same_top.mean()),
            original_perplexity=self._perplexity(original_likelihoods),
            perplexity=self._perplexity(likelihoods),
            tokens=len(kl),
        )

    def _perplexity(self, log_likelihoods: torch.Tensor) -> float:
        # A sample's last token has no label.
        labelled = log_likelihoods.view(self._shape)[:, :-1]
        return float(labelled.mean().neg().exp())
